"""Puts the start-up hook at the top of the wheel, which setuptools has no setting for."""

from pathlib import Path

from setuptools.command.build_py import build_py


class BuildWithHook(build_py):  # type: ignore[misc]
    def run(self) -> None:
        super().run()
        self.mkpath(self.build_lib)
        for name in ["_swml_run.py", "swml_run.pth"]:
            self.copy_file(str(Path(__file__).with_name(name)), self.build_lib)
