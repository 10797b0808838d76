"""What `swml run` does to Python. The first tests have stand-ins for PyTorch and for swml."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from ranks import HANG_SECONDS

REPOSITORY = Path(__file__).parents[2]
RUN = [os.environ["SWML"], "run", "--no-mpi"]
C10D = "torch.distributed.distributed_c10d"
PLUGIN = "libnccl-net-swml.so"
STAND_INS = {
    "torch/__init__.py": "",
    "torch/distributed/__init__.py": "from .distributed_c10d import make",
    "torch/distributed/distributed_c10d.py": """
def _new_process_group_helper(size, backend): return "{} of {}".format(backend, size)
def make(): return _new_process_group_helper(2, backend="gloo")
""",
    "swml/__init__.py": "",
    "swml/torch/__init__.py": "",
    "swml/torch/_run.py": "def new_group(helper, *a, **k): return 'swml on ' + helper(*a, **k)",
}
MAKE = "import torch.distributed as dist; print(dist.make())"
PLAIN, WRAPPED = "gloo of 2\n", "swml on gloo of 2\n"


def output(*command, **env):
    """Returns standard output and standard error. A variable that is None is unset."""
    env = {name: str(value) for name, value in (os.environ | env).items() if value is not None}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=HANG_SECONDS)
    assert done.returncode == 0, done.stderr
    return done.stdout, done.stderr


def python(code, *options, interpreter=sys.executable, **env):
    return output(*RUN, "--", interpreter, *options, "-c", code, **env)


@pytest.fixture
def site(tmp_path, monkeypatch):
    for name, text in STAND_INS.items():
        (tmp_path / "site" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "site" / name).write_text(text)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "site"


@pytest.mark.parametrize(
    "before",
    [
        "pass",
        f"import importlib.util as u; u.find_spec('{C10D}')",
        f"import importlib, {C10D} as m; importlib.reload(m)",
        "import threading as t; t.Thread(target=__import__, args=['torch.distributed']).start()",
        # This hook asks all finders again, as wrapt's does.
        f"""
import importlib.util, sys
class Hook:
    asked = []
    def find_spec(self, name, *_):
        if name == '{C10D}' and not self.asked:
            self.asked.append(name)
            return importlib.util.find_spec(name)
sys.meta_path.insert(1, Hook())""",
    ],
    ids=["plainly", "found first", "reloaded", "in a thread", "through another hook"],
)
def test_groups_are_wrapped_once_however_pytorch_is_imported(site, before):
    assert python(f"{before}\n{MAKE}") == (WRAPPED, "")


def test_a_program_that_makes_no_group_sees_nothing_of_it(site):
    code = f"""
import sys
print(sys.path, sorted(set(sys.modules) - {{"_swml_run", "sitecustomize"}}))
import {C10D} as c10d
print(type(c10d.__loader__), type(c10d.__spec__.loader), "swml" in sys.modules)"""
    assert python(code) == output(sys.executable, "-c", code)


def test_a_script_can_turn_it_off(site):
    assert output(*RUN, "env", "SWML_RUN=0", sys.executable, "-c", MAKE) == (PLAIN, "")


def test_the_users_sitecustomize_runs_once_and_may_import_pytorch(site):
    (site / "sitecustomize.py").write_text("import torch.distributed; print('mine'); own = 1")
    code = f"from sitecustomize import own; {MAKE}"
    assert output(*RUN, *RUN, sys.executable, "-c", code) == ("mine\n" + WRAPPED, "")


def test_a_broken_sitecustomize_is_reported_as_before(site):
    (site / "sitecustomize.py").write_text("import absent")
    assert python(MAKE) == (WRAPPED, output(sys.executable, "-c", "")[1])


def test_the_systems_python_keeps_its_sitecustomize(site):
    code = "import sys; print(getattr(sys.modules.get('sitecustomize'), '__file__', ''))"
    own, _ = output("/usr/bin/python3", "-c", code)
    printed, _ = python(f"{code}; {MAKE}", interpreter="/usr/bin/python3")
    assert printed.endswith(own + WRAPPED)


def test_a_python_without_swml_says_so_once_and_goes_on(site):
    shutil.rmtree(site / "swml")
    printed, complaint = python(f"{MAKE}; {MAKE}")
    assert printed == 2 * PLAIN
    assert complaint.count("\n") == 1
    assert sys.executable in complaint and "install swml's wheel" in complaint
    assert python(MAKE, LOCAL_RANK=1) == (PLAIN, "")


def test_with_a_lossy_wire_a_python_without_swml_fails(site):
    shutil.rmtree(site / "swml")
    with pytest.raises(AssertionError, match=r"--wire` needs swml.*install swml's wheel"):
        output(*RUN, "--wire", "bf16", sys.executable, "-c", MAKE)


def plugin(named, **env):
    """Returns what NCCL would find in its variable, if the launcher has brought `named`."""
    code = f"import os; {MAKE}; print(os.environ.get('NCCL_ENV_PLUGIN'))"
    variables = [f"{name}={value}" for name, value in {"NCCL_ENV_PLUGIN": named, **env}.items()]
    return output(*RUN, "env", *variables, sys.executable, "-c", code)[0].splitlines()[-1]


def test_a_node_that_lacks_the_named_plugin_takes_the_packages(site):
    for directory in site, site / "swml":
        (directory / PLUGIN).touch()
    for named in "", f"/absent/{PLUGIN}":
        assert plugin(named) == f"{site}/swml/{PLUGIN}"
    for named in f"{site}/{PLUGIN}", "none", "/absent/libnccl-env-site.so":
        assert plugin(named) == named


def test_a_python_that_will_not_meet_the_other_ranks_turns_the_plugin_off(site):
    (ours := site / PLUGIN).touch()
    assert plugin(ours, SWML_RUN=0) == "None"
    shutil.rmtree(site / "swml")
    assert plugin(ours) == "None"
    assert plugin("libnccl-env-site.so") == "libnccl-env-site.so"


def test_what_deepspeed_exports_brings_the_settings(site):
    variables, _ = output(*RUN, "--controller", "a,b", "env")
    exported = [line for line in variables.splitlines() if line.startswith("PYTHON")]
    code = f"import os; print(os.environ['SWML_CONTROLLER']); {MAKE}"
    assert output("env", "-i", *exported, sys.executable, "-c", code) == ("a,b\n" + WRAPPED, "")


def test_the_wheels_hook_needs_no_pythonpath(site):
    shutil.copytree(REPOSITORY / "worker/python", "source/worker/python")
    for name in ["pyproject.toml", "setup.py", "README.md", "LICENSE"]:
        shutil.copy(REPOSITORY / name, "source")
    # Without setuptools-rust, this leaves out what takes minutes to compile.
    build = "wheel --no-build-isolation --no-index --no-deps ./source"
    output(sys.executable, "-m", "pip", *build.split(), PYTHONPATH=None)
    output(sys.executable, "-m", "venv", "--without-pip", "venv")
    packages = next(Path("venv").glob("lib/python*/site-packages"))
    with zipfile.ZipFile(next(Path().glob("swml-*.whl"))) as wheel:
        wheel.extractall(packages)
    shutil.copytree(site, packages, dirs_exist_ok=True)

    assert python(MAKE, "-I", interpreter="venv/bin/python") == (WRAPPED, "")
    assert python(MAKE, interpreter="venv/bin/python") == (WRAPPED, "")
    assert output("venv/bin/python", "-c", MAKE, PYTHON_SWML_RUN=1) == (WRAPPED, "")
    code = f"import sys; assert '_swml_run' not in sys.modules; {MAKE}"
    assert output("venv/bin/python", "-c", code) == (PLAIN, "")


@pytest.mark.parametrize("backend", [["gloo"], []], ids=["gloo", "nothing"])
def test_an_unedited_program_under_torchrun_uses_the_daemon(daemon, backend):
    torchrun = "-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1"
    program = [REPOSITORY / "tests/python/unedited/sum.py", *backend]
    options = ["--no-embed", "--controller", daemon.controller, "--"]
    before = daemon.bytes_received()
    _, said = output(*RUN, *options, sys.executable, *torchrun.split(), *program)
    assert daemon.bytes_received() > before + (2 << 20), said
    assert said.count("swml: 2 ranks") == 1 and said.count("went through swml") == 1, said
