"""A device under kills, a full disk and damaged files. `tools.device.crashes` does it at length."""

import random
import re
import resource
import subprocess
import sys
from pathlib import Path

import pytest

import edgecdl_runtime as runtime
from edgecdl_runtime import Device
from edgecdl_runtime.events import log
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
        [*command, "--kills", "5", "--no-failures"], capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "5 kills" in result.stdout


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
    assert all(device.classifier.predict(sample.image).label for sample in second.samples)
    if seed == 0 or problems:
        assert "damaged" in problems[0]
        assert second.manifest.installation != first.manifest.installation
    else:  # it struck only images, or unused space
        assert len(second.samples) >= 118


@pytest.mark.parametrize("offset", [18, 62])
def test_a_header_that_looks_read_only_or_too_new_is_damage_too(device, offset):
    feed(device, frames(0, 3))
    with (device.state / "buffer.sqlite").open("r+b") as file:
        file.seek(offset)
        file.write(b"\x09")
    feed(device, frames(1, 3))
    assert (device.status().frames, (device.state / "buffer.damaged").exists()) == (3, True)


def test_damaged_settings_are_named_and_can_be_set_again(device):
    (device.state / "settings.json").write_bytes(b"")
    assert "device configure" in run("device", "status", "--state", device.state).stderr
    assert run_json("device", "configure", "--max-mib", 9, "--state", device.state)["max_mib"] == 9


def test_polling_starves_nothing_and_an_allowance_that_is_used_up_is_reported(device):
    device.settings.change(device.state, daily_mib=8)
    with Device(device.state) as polled:
        for frame in frames(0, 40):
            polled.predict(frame)
            assert polled.status().problems == []
    assert (device.status().frames, device.status().buffer_samples) == (40, 40)
    with Device(device.state) as flushed:
        for frame in frames(1, 40):
            feed(flushed, [frame])
    status = Device(device.state).status()
    assert (status.frames, "writes are used up" in status.problems[0]) == (80, True)


def test_the_runtime_reads_the_wall_clock_only_to_date_an_event():
    paths = set(Path(runtime.__file__).parent.rglob("*.py")) - {Path(log.__file__)}
    source = "".join(path.read_text() for path in paths)
    assert "time.monotonic(" in source
    assert not re.search(r"time\.time|datetime|localtime|gmtime|st_[acm]time|\.modified\(", source)
