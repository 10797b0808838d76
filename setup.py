"""Puts the start-up hook at the top of the wheel, which setuptools has no setting for.

`cmdclass` in pyproject.toml would replace the commands of setuptools-rust, and so leave Rust out.
"""

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithHook(build_py):  # type: ignore[misc]
    def run(self) -> None:
        super().run()
        for name in ["_swml_run.py", "swml_run.pth"]:
            self.copy_file(f"worker/python/startup/{name}", self.build_lib)


setup(cmdclass={"build_py": BuildWithHook})
