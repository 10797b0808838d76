"""The wheel has all that a user needs. It takes Rust's parts from the debug build, to save time.

Its name keeps it out of a plain run: `tests/python/run pytorch-newest tests/python/wheel_suite.py`.
"""

import filecmp
import os
import shutil
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from ranks import HANG_SECONDS

ROOT = Path(__file__).parents[2]
# It answers a build of a package with what `cargo build --workspace` has made of that.
CARGO = """
import json, os, subprocess, sys
if sys.argv[1] == "metadata":
    os.execvp("cargo", ["cargo", *sys.argv[1:]])
manifest = sys.argv[sys.argv.index("--manifest-path") + 1]
package = subprocess.check_output(["cargo", "pkgid", "--manifest-path", manifest]).decode().strip()
kind, name = {
    "python": ("cdylib", "libswml_python.so"),
    "c": ("cdylib", "libswml.so"),
    "nccl": ("cdylib", "libnccl_net_swml.so"),
    "swml": ("bin", "swml"),
}[manifest.split("/")[-2]]
made = {"target": {"kind": [kind]}, "filenames": [os.path.dirname(os.environ["SWML"]) + "/" + name]}
print(json.dumps({"reason": "compiler-artifact", "package_id": package, **made}))
"""
PROGRAM = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.all_reduce(torch.ones(256))
dist.destroy_process_group()
"""


def test_an_installed_wheel_serves_an_unedited_program(tmp_path):
    def run(*command, **variables):
        env = {**os.environ, "PYTHONPATH": "", **variables}
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        ran = subprocess.run(command, cwd=tmp_path, env=env, timeout=3 * HANG_SECONDS, **options)
        assert ran.returncode == 0, ran.stdout
        return ran.stdout

    ignored = shutil.ignore_patterns("target", ".git", "build", "*.egg-info")
    shutil.copytree(ROOT, tmp_path / "source", symlinks=True, ignore=ignored)
    (cargo := tmp_path / "cargo").write_text(f"#!{sys.executable}{CARGO}")
    cargo.chmod(0o755)
    run(sys.executable, "-m", "venv", "--system-site-packages", "--without-pip", "env")
    python = tmp_path / "env/bin/python"
    run(python, "-m", "pip", "install", "--no-build-isolation", "./source", CARGO=str(cargo))
    shutil.rmtree(tmp_path / "source")

    # A script that replaces PYTHONPATH leaves only the wheel's own hook.
    launcher = ["env", "PYTHONPATH=", python, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    rank = ["--master-addr=127.0.0.1", "--no-python", python, "-c", PROGRAM]
    output = run(tmp_path / "env/bin/swml", "run", "--", *launcher, *rank)
    assert "swml: 1.0 KiB went through swml" in output

    named = run(tmp_path / "env/bin/swml", "run", "printenv", "NCCL_ENV_PLUGIN").strip()
    (plugin,) = tmp_path.glob("env/lib/*/site-packages/swml/libnccl*")
    assert Path(named) == plugin and plugin.name == "libnccl-net-swml.so"
    assert filecmp.cmp(plugin, Path(os.environ["SWML"]).with_name("libnccl_net_swml.so"))


def test_the_wheels_libraries_share_their_compiled_dependencies():
    """Each has a Cargo command of its own, which compiles a crate again if its features differ."""
    features = defaultdict(set)
    for package in "swml-python", "swml-c", "swml-nccl":
        tree = ["cargo", "tree", "--package", package, "--edges=normal,no-proc-macro"]
        tree += ["--prefix=none", "--format={p}|{f}|"]
        for line in subprocess.check_output(tree, cwd=ROOT, text=True).splitlines():
            crate, its_features, _ = line.split("|")
            features[crate].add(its_features)
    assert not {crate: sets for crate, sets in features.items() if len(sets) > 1}
