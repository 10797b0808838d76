"""The lines that the hook of `swml run` prints, as far as SWML_LOG allows."""

import os
import sys


def inform(text: str) -> None:
    _write(text, silent=("off", "error", "warn"))


def warn(text: str) -> None:
    _write(f"warning: {text}", silent=("off", "error"))


def _write(text: str, silent: tuple[str, ...]) -> None:
    if os.environ.get("SWML_LOG", "").strip().lower() not in silent:
        sys.stderr.write(f"swml: {text}\n")
