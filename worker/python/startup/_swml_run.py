"""Under `swml run`, has PyTorch make its process groups through `swml.torch._run`.

Every Python that the command starts imports this, through `sitecustomize.py` or the wheel's
`swml_run.pth`. So it imports nothing new at the start, and keeps to the syntax of Python 3.4.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

C10D = "torch.distributed.distributed_c10d"
HELPER = "_new_process_group_helper"
PLUGIN_VARIABLE, PLUGIN = "NCCL_ENV_PLUGIN", "libnccl-net-swml.so"


class Finder:
    """Lets the other finders find a module, and gives it a loader that patches it."""

    def __init__(self, name: str, patch: "Callable[[ModuleType], None]") -> None:
        self._name, self._patch = name, patch

    def find_spec(self, name: str, *args: "Any", **kwargs: "Any") -> "ModuleSpec | None":
        if name != self._name:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, *args, **kwargs) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = Loader(spec.loader, self._patch)  # type: ignore[assignment]
                return spec
        return None


class Loader:
    def __init__(self, loader: "Any", patch: "Callable[[ModuleType], None]") -> None:
        self._loader, self._patch = loader, patch

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "Any") -> None:
        # Tools that read a module's source look at its loader's type.
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._patch(module)


def after_import(name: str, patch: "Callable[[ModuleType], None]") -> None:
    sys.meta_path.insert(0, Finder(name, patch))
    if name in sys.modules:
        patch(sys.modules[name])


def patch_c10d(c10d: "ModuleType") -> None:
    import functools

    original = getattr(c10d, HELPER, None)
    if original is None:
        go_without("this PyTorch has no " + HELPER + ": use a version that swml is tested with")
        return
    # Another import hook may have asked our finder a second time.
    if hasattr(original, "uses_swml"):
        return
    find_plugin()
    import_once = functools.lru_cache(maxsize=None)(import_new_group)

    @functools.wraps(original)
    def helper(*args: "Any", **kwargs: "Any") -> "Any":
        new_group = import_once()
        return new_group(original, *args, **kwargs) if new_group else original(*args, **kwargs)

    helper.__dict__["uses_swml"] = True
    setattr(c10d, HELPER, helper)


def patch_deepspeed(_: "ModuleType") -> None:
    # A launcher's Python may lack swml. A rank's says so when it makes its group.
    try:
        from swml.torch._gradients.deepspeed import patch
    except ImportError:
        return
    patch()


def has_wire() -> bool:
    return bool(os.environ.get("SWML_RUN_WIRE", ""))


def import_new_group() -> "Callable[..., Any] | None":
    try:
        from swml.torch._run import new_group
    except Exception as error:
        problem = sys.executable + " cannot import it (" + str(error) + ")"
        go_without(problem + ": install swml's wheel with that Python's pip")
        return None
    return new_group


def find_plugin() -> None:
    """Names the package's plugin if this node has no other, before the program can start NCCL."""
    from importlib.util import find_spec

    named = os.environ.get(PLUGIN_VARIABLE)
    if named and (os.path.basename(named) != PLUGIN or os.path.isfile(named)):
        return
    for directory in getattr(find_spec("swml"), "submodule_search_locations", None) or []:
        if os.path.isfile(os.path.join(directory, PLUGIN)):
            os.environ[PLUGIN_VARIABLE] = os.path.join(directory, PLUGIN)


def turn_plugin_off() -> None:
    """The other ranks do so when they miss this one, and could not connect to it otherwise."""
    if os.path.basename(os.environ.get(PLUGIN_VARIABLE, "")) == PLUGIN:
        del os.environ[PLUGIN_VARIABLE]


def go_without(reason: str) -> None:
    if has_wire():
        raise RuntimeError("`swml run --wire` needs swml, but " + reason)
    turn_plugin_off()
    # The ranks of one host have the same Python, so the first speaks for all.
    if os.environ.get("LOCAL_RANK", "0") == "0" and sys.stderr:
        sys.stderr.write("swml: this program runs without swml, as " + reason + "\n")


def restore_variables() -> None:
    """DeepSpeed brings other nodes only the copies whose names start with PYTHON."""
    for name, value in list(os.environ.items()):
        if name.startswith("PYTHON_SWML_"):
            os.environ.setdefault(name[len("PYTHON_") :], value)


if "SWML_RUN" not in os.environ:
    restore_variables()
if os.environ.get("SWML_RUN") == "1":
    after_import(C10D, patch_c10d)
    if has_wire():
        after_import("deepspeed", patch_deepspeed)
elif os.environ.get("SWML_RUN") == "0":
    turn_plugin_off()
