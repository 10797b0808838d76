"""The back end is compiled once and safely. A script stands in for the compiler, which is slow."""

import os
import shutil
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest
import torch

import swml
from swml.torch import _build

# It writes its output in two steps, so that a reader of half a library would show.
COMPILER = """#!/bin/sh
echo ran >>"$0.runs"
while [ "$1" != -o ]; do shift; done
printf half >"$2"
sleep 1
[ ! -e "$0.broken" ] || { echo "error: no such header" >&2; exit 1; }
printf whole >"$2"
"""


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    (compiler := tmp_path / "my compiler").write_text(COMPILER)
    compiler.chmod(0o755)
    (package := tmp_path / "package").mkdir()
    monkeypatch.setattr(_build, "_PACKAGE", package)
    monkeypatch.setenv("CXX", f"'{compiler}'")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return compiler


def runs_of(compiler):
    return compiler.with_suffix(".runs").read_text().count("ran")


def outcome(_):
    try:
        return _build.library().read_text()
    except swml.Error as error:
        return str(error)


def outcomes_at_once(count):
    with ProcessPoolExecutor(count, get_context("fork")) as pool:
        return set(pool.map(outcome, range(count)))


def test_of_64_ranks_one_compiles_and_says_so(compiler, capfd):
    assert outcomes_at_once(64) == {"whole"}
    assert runs_of(compiler) == capfd.readouterr().err.count("compiling the back end") == 1


def test_without_locks_no_rank_gets_half_a_library(compiler, monkeypatch):
    monkeypatch.setattr(_build.fcntl, "flock", lambda *_: os.close(-1))
    assert outcomes_at_once(8) == {"whole"}


def test_a_failure_reaches_those_who_wait_and_the_next_launch_tries_again(compiler):
    compiler.with_suffix(".broken").touch()
    for failure in outcomes_at_once(8):
        assert "cannot compile the back end" in failure and "no such header" in failure
    assert runs_of(compiler) < 8
    compiler.with_suffix(".broken").unlink()
    assert outcome(0) == "whole"


def test_another_build_of_pytorch_or_other_sources_get_another_library(monkeypatch, tmp_path):
    names = {_build._name()}
    monkeypatch.setattr(torch.version, "git_version", "another")
    names.add(_build._name())
    (tmp_path / "lib").mkdir()
    monkeypatch.setattr(_build, "_TORCH", tmp_path)
    for build_id in "one", "two":
        (tmp_path / "lib/libtorch_cpu.so").write_text(build_id)
        names.add(_build._name())
    monkeypatch.setattr(_build, "_SOURCES", shutil.copytree(_build._SOURCES, tmp_path / "csrc"))
    (tmp_path / "csrc/swml.h").write_text("another")
    assert len(names | {_build._name()}) == 5


def test_what_was_built_ahead_needs_no_compiler_and_no_home(compiler, monkeypatch):
    built = _build.build_ahead()
    compiler.unlink()
    monkeypatch.setenv("XDG_CACHE_HOME", "/proc/none")
    assert _build.library() == built


@pytest.mark.parametrize(
    ("variables", "advice"),
    [
        ({"CXX": "", "PATH": "/none"}, "no C.. compiler.*apt install g.*swml.torch build"),
        ({"CXX": "g++-99"}, "CXX names 'g..-99'"),
        ({"CXX": '"'}, "CXX is no command"),
        ({"CXX": "true"}, "true cannot compile"),
        ({"XDG_CACHE_HOME": "/proc/none"}, "set XDG_CACHE_HOME to a writable directory"),
    ],
)
def test_the_error_says_what_to_do(compiler, monkeypatch, variables, advice):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(swml.Error, match=advice):
        _build.library()
