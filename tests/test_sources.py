import json
import signal
import subprocess
import threading
import time
from contextlib import contextmanager, suppress

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgecdl.store.inputs import read_unlabelled
from edgecdl_runtime.frames.video import live_frames, video_frames
from edgecdl_runtime.system.urls import shown
from tests.support import (
    CLASSES,
    SIZE,
    frames,
    free_port,
    is_listening,
    program,
    run,
    start,
    wait_until,
    write_video,
)

PASSWORD = "hunter2-secret"


def test_a_video_in_a_folder_gives_each_frames_own_prediction(device, tmp_path):
    pictures = frames(0, 12)
    (card := tmp_path / "card").mkdir()
    write_video(card / "take.avi", pictures).rename(card / "take: 100%d.AVI")
    result = run("device", "run", card, "--state", device.state, "--json")
    assert [json.loads(line) for line in result.stdout.splitlines()] == [
        {"path": f"{card}/take: 100%d.AVI", "frame": n, **device.classifier.predict(p).as_dict()}
        for n, p in enumerate(pictures)
    ]


def test_predict_takes_a_video_that_is_named_and_tells_of_those_in_a_folder(learnt, day, tmp_path):
    video = write_video(tmp_path / "clip.AVI", frames(0, 40, ["rows", "checks"]))
    (tmp_path / "photo.png").symlink_to(day / "rows/0.png")
    result = run("predict", learnt / "model.onnx", tmp_path, video, "--json")
    lines = map(json.loads, result.stdout.splitlines())
    found = [(line.get("frame"), line["label"]) for line in lines]
    assert found == [(None, "rows"), *enumerate(["rows", "checks"] * 20)]
    assert "videos passed over: 1" in result.stderr


def test_a_phones_video_is_turned_upright(tmp_path):
    (frame,) = frames(0, 1)
    (found,) = video_frames(write_video(tmp_path / "phone.mov", [frame], rotation=90))
    np.testing.assert_array_equal(found, np.rot90(frame))


@pytest.mark.parametrize("suffix", [".avi", ".mp4", ".mkv"])
def test_a_truncated_video_is_named_and_fails_the_command(device, tmp_path, suffix):
    path = write_video(tmp_path / f"cut{suffix}", frames(0, 100), "mpeg4", "yuv420p")
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    result = run("device", "run", path, "--state", device.state)
    assert result.exit_code == 1
    assert "cannot read the video" in result.stdout.splitlines()[-1]


def test_one_damaged_frame_costs_only_itself(device, tmp_path):
    path = write_video(tmp_path / "card.avi", frames(0, 20), "mjpeg", "yuvj420p")
    with av.open(str(path)) as video:
        damaged = bytes(list(video.demux())[5])
    path.write_bytes(path.read_bytes().replace(damaged, bytes(len(damaged))))
    result = run("device", "run", path, "--state", device.state)
    assert (result.exit_code, device.status().frames) == (1, 19)


@pytest.mark.parametrize("start_of_url", ["", "rtsp:/", "rtps://"])
def test_a_mistyped_source_is_refused_and_not_repeated(device, start_of_url):
    for command in (["configure", "--source"], ["run"]):
        source = f"{start_of_url}me:{PASSWORD}@127.0.0.1/belt"
        result = run("device", *command, source, "--state", device.state)
        assert (result.exit_code, PASSWORD in result.output) == (1, False)


def test_a_playlist_named_as_a_video_reads_no_other_file(device, tmp_path):
    write_video(tmp_path / "private.avi", frames(0, 3))
    (tmp_path / "list.avi").write_text("ffconcat version 1.0\nfile private.avi\n")
    result = run("device", "run", tmp_path / "list.avi", "--state", device.state)
    assert (result.exit_code, device.status().frames) == (1, 0)


def test_a_round_takes_a_videos_distinct_frames(project, tmp_path):
    pictures = [frame for frame in frames(0, 10) for _ in range(5)]
    video = write_video(tmp_path / "belt.avi", [*pictures, 0 * pictures[0]])
    assert len(read_unlabelled(project, [video]).keys) == 10


@given(st.text("aZ9@:/?#%&= .", min_size=1), st.sampled_from(["", "/live", ":554/a?b=c"]))
def test_no_part_of_a_password_is_shown(password, rest):
    marked = "".join(f"~~{character}" for character in password).replace("~", "Q") + "Q"
    for url in (f"rtsp://me:{marked}@host{rest}", f"rtsp://host/user=me&password={marked}"):
        assert "Q" not in shown(url)
    assert shown(f"rtsp://me:Q@Q@host{rest}") in ("rtsp://host", "rtsp://host:554")


@pytest.fixture
def camera(tmp_path):
    """The URL of a real RTSP server on loopback, and a way to run it with one class on show."""
    port, server = free_port(), program("mediamtx")
    url = f"rtsp://viewer:{PASSWORD}@127.0.0.1:{port}/belt"
    rights = [{"action": "publish"}, {"action": "read"}]
    config = {
        "rtspAddress": f"127.0.0.1:{port}",
        "rtspTransports": ["tcp"],
        **dict.fromkeys(("rtmp", "hls", "webrtc", "srt"), False),
        "authInternalUsers": [{"user": "viewer", "pass": PASSWORD, "permissions": rights}],
        "paths": {"belt": {}},
    }
    (tmp_path / "mediamtx.yml").write_text(json.dumps(config))

    def publish(label):
        options = {"rtsp_transport": "tcp"}
        with suppress(av.FFmpegError), av.open(url, "w", format="rtsp", options=options) as output:
            stream = output.add_stream("libx264", 25, {"tune": "zerolatency", "g": "5", "crf": "8"})
            stream.width = stream.height = SIZE
            for frame in frames(0, 3000, [label]):
                output.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
                time.sleep(0.02)

    @contextmanager
    def showing(label):
        with subprocess.Popen([server], cwd=tmp_path, stdout=subprocess.DEVNULL) as process:
            publisher = threading.Thread(target=publish, args=(label,), daemon=True)
            try:
                wait_until(lambda: is_listening(port))
                publisher.start()
                yield
            finally:
                process.kill()
        publisher.join()

    return url, showing


def test_a_stream_outlasts_its_servers_restart_and_stops_cleanly(device, camera, tmp_path):
    url, showing = camera
    run("device", "configure", "--source", url, "--state", device.state)
    lines = []
    with start("device", "run", "--state", device.state, "--json") as process:
        watchdog = threading.Timer(120, process.kill)
        watchdog.start()
        for label in CLASSES[1:]:
            with showing(label):
                while sum(f'"{label}"' in line for line in lines) < 5:
                    lines.append(process.stdout.readline())
                    assert lines[-1], process.stderr.read()
        process.send_signal(signal.SIGTERM)
        lines += process.stdout.readlines()
        log = process.stderr.read()
        watchdog.cancel()
    assert (process.returncode, device.status().frames) == (0, len(lines))
    assert (log.count("connected"), "trying again" in log) == (2, True)
    pack = device.pack(tmp_path / "one.pack")
    shown_settings = run("device", "configure", "--state", device.state).output
    assert PASSWORD not in log + "".join(lines) + pack.manifest.to_json().decode() + shown_settings


def test_a_slow_reader_gets_the_newest_frame(camera):
    url, showing = camera
    with showing("rows"):
        source = live_frames(url, threading.Event())
        first, _ = next(source)
        wait_until(lambda: time.sleep(0.3) or next(source)[0] > first + 200, seconds=30)
        source.close()


def test_a_wrong_password_is_explained_and_not_shown(device, camera):
    url, showing = camera
    wrong = url.replace(PASSWORD, "wrong-guess")
    with showing("rows"), start("device", "run", wrong, "--state", device.state) as process:
        line = next(line for line in process.stderr if "trying again" in line)
        process.terminate()
    assert ("401" in line, "wrong-guess" in line, process.returncode) == (True, False, 0)


def test_a_camera_that_is_unplugged_is_waited_for(device):
    with start("device", "run", "/dev/video999", "--state", device.state) as process:
        line = next(line for line in process.stderr if "trying again" in line)
        process.terminate()
    assert ("No such file" in line, process.returncode) == (True, 0)


def test_a_video_whose_title_is_not_utf_8_is_read(tmp_path):
    path = write_video(tmp_path / "clip.mkv", frames(0, 3), "ffv1", "bgr0")
    assert b"Lavf" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"Lavf", b"L\xe4vf"))
    assert len(list(video_frames(path))) == 3
