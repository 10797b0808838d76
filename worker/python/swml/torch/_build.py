"""Compiles the C++ back end for the installed PyTorch, once.

PyTorch's C++ interface changes with each release, and a library that was built for another crashes.
So a library's name has a hash of the exact build of PyTorch, and of our sources.
"""

import contextlib
import fcntl
import hashlib
import os
import platform
import re
import secrets
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import TextIO

import torch

from swml._errors import Error

_PACKAGE = Path(__file__).parent
_SOURCES = _PACKAGE / "csrc"
_TORCH = Path(torch.__file__).parent
_C10D = "torch/csrc/distributed/c10d"
# Each name that its header has becomes the macro HAS_name. Nightly builds make versions no guide.
_FEATURES = {
    f"{_C10D}/Backend.hpp": [
        "addEphemeralTimeout",
        "all_gather_single",
        "all_gather_single_coalesced",
        "all_to_all_single",
        "gather_single",
        "reduce_scatter_single",
        "reduce_scatter_single_coalesced",
    ],
    f"{_C10D}/Work.hpp": ["hasFutureResult"],
    f"{_C10D}/hooks/FlightRecorderHook.hpp": ["FlightRecorderHook"],
    "c10/core/impl/VirtualGuardImpl.h": ["isStreamCapturing"],
}
_AHEAD = "run `python -m swml.torch build` where this environment is made, as in its Dockerfile"


def library() -> Path:
    """Returns the library that was built ahead, or else the one in the user's cache."""
    ahead = _PACKAGE / _name()
    return ahead if ahead.exists() else _build_in(_cache())


def build_ahead() -> Path:
    """Builds into the package if it can, so that every user of an image has the library."""
    return _build_in(_PACKAGE if os.access(_PACKAGE, os.W_OK) else _cache())


def flags() -> list[str]:
    """What a compiler or a linter needs to read the sources."""
    # Conda and Debian keep the headers in the prefix that holds lib/python3.
    is_whole = (_TORCH / "include/torch/library.h").exists()
    headers = (_TORCH / "include" if is_whole else _TORCH / "../../../../include").resolve()
    features = [
        name
        for header, names in _FEATURES.items()
        for name in names
        if (headers / header).exists() and re.search(rf"\b{name}\(", (headers / header).read_text())
    ]
    # Later versions attach that hook to every group themselves.
    if hasattr(torch.distributed.distributed_c10d._world, "pg_flight_recorder_hooks"):
        features = [name for name in features if name != "FlightRecorderHook"]
    folders = [headers, headers / "torch/csrc/api/include"]
    return [
        "-std=c++17" if torch.__version__ < "2.12" else "-std=c++20",
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *(f"-DHAS_{name}" for name in features),
        *(f"-isystem{folder}" for folder in folders if folder != Path("/usr/include")),
    ]


def _cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "swml"


def _name() -> str:
    code = _TORCH / "lib/libtorch_cpu.so"
    # Hosts that share a home directory may have different systems.
    system = platform.machine(), os.confstr("CS_GNU_LIBC_VERSION")
    digest = hashlib.sha256(repr((system, torch.version.git_version, code.stat().st_size)).encode())
    with code.open("rb") as file:
        # The build's id and the sizes of its segments are at the start.
        digest.update(file.read(1 << 16))
    for source in [Path(__file__), *sorted(_SOURCES.iterdir())]:
        digest.update(source.read_bytes())
    return f"backend-{torch.__version__}-{digest.hexdigest()[:16]}.so"


def _build_in(folder: Path) -> Path:
    target = folder / _name()
    if target.exists():
        return target
    compiler = _compiler()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with target.with_suffix(".lock").open("a+") as lock:
            _build_once(compiler, target, lock)
    except OSError as error:
        raise Error(
            f"cannot keep the compiled back end in {folder} ({error.strerror}): set "
            f"XDG_CACHE_HOME to a writable directory, or {_AHEAD}"
        ) from error
    return target


def _build_once(compiler: list[str], target: Path, lock: TextIO) -> None:
    """One process compiles while the others wait. If it fails, the lock's file tells them why."""
    failures_before = os.fstat(lock.fileno()).st_size
    # Where a file system has no locks each process compiles, which is slow but safe.
    with contextlib.suppress(OSError):
        fcntl.flock(lock, fcntl.LOCK_EX)
    lock.seek(failures_before)
    failure = lock.read()
    if _is_there(target):
        return
    # The linker makes this file only at the end, so a launch that is killed seldom leaves it.
    output = target.with_suffix(f".{secrets.token_hex(8)}")
    try:
        if not failure:
            lock.write(failure := _compile(compiler, output))
        if failure:
            raise Error(failure)
        # Replacing the file would crash the processes of other hosts that have loaded it.
        if not _is_there(target):
            output.rename(target)
    finally:
        output.unlink(missing_ok=True)


def _is_there(file: Path) -> bool:
    """Reads the directory, since NFS remembers for a while that a file was missing."""
    return file.name in os.listdir(file.parent)


def _compiler() -> list[str]:
    try:
        chosen = shlex.split(os.environ.get("CXX", ""))
    except ValueError as error:
        raise Error(f"CXX is no command that a shell could read ({error}): correct it") from error
    for command in [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    lack = f"CXX names {chosen[0]!r}, which is no program" if chosen else "there is no C++ compiler"
    raise Error(
        f"the back end must be compiled once for PyTorch {torch.__version__}, but {lack}: install "
        f"one, as with `apt install g++`, and name it in CXX if it is not c++. Or {_AHEAD}"
    )


def _compile(compiler: list[str], output: Path) -> str:
    """Returns why it failed, if it did."""
    sys.stderr.write(
        f"swml: compiling the back end for PyTorch {torch.__version__}, which takes about a "
        "minute and is needed only once\n"
    )
    # The work is done in libswml and PyTorch, so more optimisation would only take longer.
    command = [*compiler, *flags(), "-Og", "-shared", "-fPIC", "-pthread", "-w"]
    command += [str(_SOURCES / "library.cc"), "-o", str(output)]
    command += [f"-L{_TORCH / 'lib'}", "-ltorch_cpu", "-lc10", "-ldl"]
    ran = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if ran.returncode == 0 and output.exists():
        return ""
    return (
        f"{compiler[0]} cannot compile the back end for PyTorch {torch.__version__}. It needs "
        "PyTorch 2.9 or later with its headers, and GCC 11 or a like Clang, which CXX can name. "
        f"It ended with status {ran.returncode}:\n{shlex.join(command)}\n{ran.stderr[:4000]}"
    )
