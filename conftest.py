"""Settings shared by tests/ and device_tests/. It must load on a device, with pytest alone."""

import os
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # some tests import it before edgecdl does
if "PYTEST_XDIST_WORKER" in os.environ:  # one of several processes
    os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_addoption(parser):
    group = parser.getgroup("device tests")
    group.addoption("--model", type=Path, action="append", help="A bundle. May be repeated.")
    group.addoption("--seconds", type=float, default=0.2, help="Length of each sustained run.")
