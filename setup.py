"""Places the start-up hook and names NCCL's plugin, which setuptools has no settings for.

`cmdclass` in pyproject.toml would replace the commands of setuptools-rust, and so leave Rust out.
"""

from setuptools import setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py


class BuildWithHook(build_py):  # type: ignore[misc]
    def run(self) -> None:
        super().run()
        for name in ["_swml_run.py", "swml_run.pth"]:
            self.copy_file(f"worker/python/startup/{name}", self.build_lib)


class BuildWithPlugin(build_ext):  # type: ignore[misc]
    def get_ext_filename(self, fullname: str) -> str:
        if fullname.endswith("libnccl-net-swml"):
            return fullname.replace(".", "/") + ".so"
        return str(super().get_ext_filename(fullname))


setup(cmdclass={"build_py": BuildWithHook, "build_ext": BuildWithPlugin})
