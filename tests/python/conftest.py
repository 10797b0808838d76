"""The daemon for the tests. tests/python/run gives them a network namespace of their own."""

import json
import os
import socket
import subprocess

import pytest

from ranks import wait_until


class Daemon:
    def __init__(self, directory, ip="127.0.0.1", interface="lo"):
        self.controller, self._address = f"{ip}:50099", (ip, 50099)
        self._admin = ["--admin-socket", f"{directory}/{ip}.sock"]
        self._network = ["--backend", "udp", "--interface", interface, "--ip", ip]
        # Ranks on one host would reduce among themselves, and leave the daemon idle.
        self.env = {"SWML_CONTROLLER": self.controller, "SWML_EMBED": "0"}
        self.start()

    def start(self):
        command = [os.environ["SWML"], "serve", *self._network, "--listen", self.controller]
        self.process = subprocess.Popen([*command, *self._admin, "--log-level", "warn"])
        wait_until(self._listens)

    def close(self):
        self.process.kill()
        self.process.wait()

    def show(self, table):
        command = [os.environ["SWML"], "show", table, "--json", *self._admin]
        return json.loads(subprocess.check_output(command))

    def bytes_received(self):
        return sum(port["rx_bytes"] for port in self.show("ports"))

    def _listens(self):
        assert self.process.poll() is None, "the daemon has ended"
        with socket.socket() as probe:
            return probe.connect_ex(self._address) == 0


def pytest_configure():
    if "SWML_TESTS_ISOLATED" not in os.environ:
        pytest.exit("start these tests with tests/python/run")


@pytest.fixture(scope="session", autouse=True)
def compiled_back_end():
    """It is compiled before any rank's timeout runs."""
    from swml.torch import _build

    return _build.library()


@pytest.fixture(scope="session")
def daemon(tmp_path_factory):
    daemon = Daemon(tmp_path_factory.mktemp("daemon"))
    yield daemon
    daemon.close()


@pytest.fixture(params=["daemon", "embedded"])
def env(request, daemon):
    """The environment of ranks, for each of the two ways to reduce."""
    return daemon.env if request.param == "daemon" else {}


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """A case of PyTorch's that skips itself fails, until it is listed as left out."""
    report = yield
    if report.skipped:
        report.outcome, report.longrepr = "failed", f"it was skipped: {report.longrepr}"
    return report
