"""A device under kills, a full disk and damaged files. `tools.device.crashes` does it at length."""

import random
import resource
import subprocess
import sys

import pytest

from edgecdl_runtime import Device
from tests.support import feed, frames, run, run_json


def test_after_kills_it_starts_whole_and_has_all_that_it_committed(learnt, day, tmp_path):
    command = [
        sys.executable,
        "-m",
        "tools.device.crashes",
        learnt / "project",
        day,
        "--out",
        tmp_path,
    ]
    result = subprocess.run(
        [*command, "--kills", "8", "--no-failures"], capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "8 kills" in result.stdout


def test_a_disk_that_takes_nothing_stops_no_prediction_and_loses_no_frame(device):
    feed(device, frames(0, 10))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        labels, status = feed(device, frames(1, 30, ["rows"])), device.status()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert labels == ["rows"] * 30
    assert "the buffer cannot be written" in status.problems[0]
    status = device.status()
    assert (status.frames, status.buffer_samples, status.problems) == (40, 40, [])


def test_a_nearly_full_disk_is_left_alone_and_reported(device, monkeypatch):
    for module in ("buffer", "status"):
        monkeypatch.setattr(f"edgecdl_runtime.device.{module}.LEFT_FREE", 2**60)
    feed(device, frames(0, 10))
    status = Device(device.state).status()
    assert (status.frames, status.buffer_samples) == (10, 0)
    assert "the disk is full" in status.problems[0]


@pytest.mark.parametrize("seed", range(12))
def test_a_damaged_buffer_stops_nothing(device, day, tmp_path, seed):
    feed(device, frames(0, 30))
    device.close()
    first = device.pack(tmp_path / "first.pack")
    path, draw = device.state / "buffer.sqlite", random.Random(seed)
    data = bytearray(path.read_bytes())
    start = 0 if seed == 0 else draw.randrange(len(data) - 2000)
    data[start : start + 2000] = draw.randbytes(2000)
    path.write_bytes(data)
    result = run("device", "run", day, "--state", device.state)
    assert (result.exit_code, len(result.stdout.splitlines())) == (0, 90)
    problems = run_json("device", "status", "--state", device.state)["problems"]
    second = device.pack(tmp_path / "second.pack")
    assert all(device.classifier.predict(sample).label for sample in second.samples)
    if seed == 0 or problems:
        assert "damaged" in problems[0]
        assert second.manifest.installation != first.manifest.installation
    else:  # it struck only images, or unused space
        assert len(second.samples) >= 118


def test_a_wall_clock_that_runs_backwards_changes_nothing(device, monkeypatch):
    clock = iter(range(10**9, 0, -1000))
    monkeypatch.setattr("time.time", lambda: next(clock))
    for seed in range(3):
        feed(device, frames(seed, 10))
    assert device.status().buffer_samples == 30
