"""Live sources: a real RTSP server, real GStreamer, an MJPEG camera and a stand-in V4L2 driver."""

import base64
import io
import os
import signal
import socket
import subprocess
import threading
import time
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from itertools import cycle
from pathlib import Path

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgecdl_runtime import Device
from edgecdl_runtime.frames.capture import Capture
from edgecdl_runtime.frames.images import encode
from edgecdl_runtime.frames.sources import open_source
from edgecdl_runtime.system.urls import shown
from tests.support import CLASSES, frames, program, run, run_json, serving, start, wait_until
from tools.device.servers import free_port, rtsp_server, streaming

PASSWORD = "hunter2-secret"


def opened(source, backlog=1, **capture):
    return closing(open_source(source, Capture(**capture), threading.Event(), backlog))


def next_frame(source):
    found = []
    wait_until(lambda: found.append(source.take()) or found[-1], seconds=30)
    return found[-1]


@pytest.mark.parametrize("start_of_url", ["", "rtsp:/", "rtps://", "http://#", "http://a:b/"])
def test_a_mistyped_source_is_refused_and_not_repeated(device, start_of_url):
    for command in (["configure", "--source"], ["run"], ["camera", "add", "north"]):
        source = f"{start_of_url}me:{PASSWORD}@127.0.0.1/belt"
        result = run("device", *command, source, "--state", device.state)
        assert (result.exit_code, PASSWORD in result.output) == (1, False)
        assert ("%23" in result.output) == start_of_url.startswith("http")


@pytest.mark.parametrize("url", ["rtsp://me:pa[ss@127.0.0.1/x", "http://[::1]:81/video#left"])
def test_a_url_that_ffmpeg_can_open_is_not_refused(device, url):
    run_json("device", "configure", "--source", url, "--state", device.state)
    assert Device(device.state).settings.source == url


def test_a_stream_whose_picture_stops_while_its_sound_goes_on_is_opened_again(
    tmp_path, monkeypatch
):
    with av.open(file := io.BytesIO(), "w", format="mpegts") as output:
        video = output.add_stream("mpeg2video", 25, width=32, height=32)
        sound = output.add_stream("mp2", 44100)
        for frame in frames(0, 9):
            output.mux(video.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        for _ in range(2000):
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 2304), np.int16), "s16", "stereo")
            silence.sample_rate = 44100
            output.mux(sound.encode(silence))

    class Camera(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            with suppress(OSError):
                for at in range(0, len(data := file.getvalue()), 4096):
                    self.wfile.write(data[at : at + 4096])
                    time.sleep(0.03)

    monkeypatch.setattr("edgecdl_runtime.frames.live.SILENCE", 1)
    monkeypatch.setattr("edgecdl_runtime.frames.live._GRACE", 0)
    with serving(Camera) as port, opened(f"http://127.0.0.1:{port}/a.ts") as source:
        next_frame(source)
        wait_until(lambda: "no frames" in (source.problem() or ""), seconds=10)


@given(st.text("aZ9@:/?#%&= .", min_size=1), st.sampled_from(["", "/live", ":554/a?b=c"]))
def test_no_part_of_a_password_is_shown(password, rest):
    marked = "".join(f"~~{character}" for character in password).replace("~", "Q") + "Q"
    urls = (f"rtsp://me:{marked}@host{rest}", f"rtsp://host/user=me&password={marked}")
    assert not any("Q" in shown(url) for url in (*urls, f"gst:rtspsrc user-pw={marked}"))
    assert shown(f"rtsp://me:Q@Q@host{rest}") in ("rtsp://host", "rtsp://host:554")


@pytest.fixture
def camera(tmp_path):
    """The URL of a real RTSP server on loopback, and a way to run it with one class on show."""
    url = f"rtsp://viewer:{PASSWORD}@127.0.0.1:{(port := free_port())}/belt"

    @contextmanager
    def showing(label):
        with (
            rtsp_server(program("mediamtx"), tmp_path, port, "viewer", PASSWORD),
            streaming(url, cycle(frames(0, 100, [label])).__next__, 50, g="5", crf="8"),
        ):
            yield

    return url, showing


def test_a_stream_outlasts_its_servers_restart_beside_a_dead_camera(device, camera, tmp_path):
    (url, showing), where, lines = camera, ("--state", device.state), []
    run_json("device", "configure", "--source", url, *where)
    run_json("device", "camera", "add", "dead", "/dev/video999", *where)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(address := str(tmp_path / "notify"))
        systemd.settimeout(60)
        environment = os.environ | {"NOTIFY_SOCKET": address}
        with start("device", "run", *where, "--json", env=environment) as process:
            (timer := threading.Timer(120, process.kill)).start()
            for label in CLASSES[1:]:
                with showing(label):
                    while sum(f'"{label}"' in line for line in lines) < 50:
                        lines.append(process.stdout.readline())
                        assert lines[-1], process.stderr.read()
            problems = Device(device.state).status().problems
            process.send_signal(signal.SIGTERM)
            lines += process.stdout.readlines()
            log = process.stderr.read()
            timer.cancel()
        assert [systemd.recv(99), systemd.recv(99)] == [b"READY=1", b"WATCHDOG=1"]
    assert (process.returncode, device.status().frames) == (0, len(lines))
    assert (log.count("connected"), "trying again" in log) == (2, True)
    assert "camera dead: /dev/video999: No such file or directory" in problems
    assert [event["label"] for event in run_json("device", "events", *where)] == list(CLASSES[1:])
    texts = [run("device", *c, *where).output for c in (["configure"], ["camera", "list"])]
    texts += [
        log,
        *lines,
        Device(device.state).pack(tmp_path / "one.pack").manifest.to_json().decode(),
    ]
    assert PASSWORD not in "".join(texts)


def test_a_slow_reader_gets_the_newest_frame_or_else_is_told_that_it_is_behind(camera):
    url, showing = camera
    with showing("rows"), opened(url) as newest, opened(url, backlog=4) as patient:
        first = next_frame(newest).number
        wait_until(lambda: time.sleep(0.3) or next_frame(newest).number > first + 100, seconds=20)
        assert (newest.problem(), "may be missed" in patient.problem()) == (None, True)


def test_a_wrong_password_is_explained_and_not_shown(camera):
    url, showing = camera
    with showing("rows"), opened(url.replace(PASSWORD, "wrong-guess")) as source:
        wait_until(source.problem)
        assert ("401" in source.problem(), "wrong-guess" in source.problem()) == (True, False)


@pytest.mark.parametrize("first_boundary", [b"--frame\r\n", b""])
def test_an_mjpeg_camera_is_read_with_its_password_however_it_begins(first_boundary):
    jpeg, expected = encode(frames(0, 1)[0]), f"Basic {base64.b64encode(b'cam:ab#12').decode()}"

    class Camera(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.headers["Authorization"] == expected else 401)
            self.send_header("WWW-Authenticate", 'Basic realm="cam"')
            self.send_header("Content-Type", "multipart/x-mixed-replace;boundary=frame")
            self.end_headers()
            part = b"Content-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%s\r\n--frame\r\n"
            with suppress(OSError):
                self.wfile.write(first_boundary)
                for _ in range(3000):
                    self.wfile.write(part % (len(jpeg), jpeg))
                    time.sleep(0.01)

    with serving(Camera) as port, opened(f"http://cam:ab%2312@127.0.0.1:{port}/stream") as source:
        assert np.abs(next_frame(source).picture.whole() - frames(0, 1)[0].astype(int)).mean() < 6


def test_a_pipeline_gives_its_colours_at_the_rate_asked_and_its_error_is_told():
    program("gst-launch-1.0")
    caps = "'video/x-raw,width=1280,height=720,framerate=30/1,format=NV12'"
    pipeline = (
        f"gst:videotestsrc is-live=true pattern=solid-color foreground-color=0xffc86428 ! {caps}"
    )
    with opened(pipeline, backlog=9, rate=10) as source, opened("gst:nothing ! queue") as wrong:
        found = [next_frame(source) for _ in range(9)]
        wait_until(wrong.problem)
        assert 'no element "nothing"' in wrong.problem()
    assert np.abs(found[0].picture.whole() - np.array([200, 100, 40])).max() <= 5
    assert sum(frame.seconds for frame in found[1:]) > 0.7


@pytest.mark.parametrize("stalls", [False, True])
def test_a_v4l2_camera_that_stalls_or_is_unplugged_is_opened_again(
    tmp_path, monkeypatch, stalls, caplog
):
    code, driver = Path(__file__).with_name("v4l2_driver.c"), tmp_path / "driver.so"
    subprocess.run([program("gcc"), "-w", "-shared", "-fPIC", code, "-o", driver], check=True)
    monkeypatch.setenv("LD_PRELOAD", str(driver))
    if stalls:
        monkeypatch.setenv("STALL", "1")
        monkeypatch.setattr("edgecdl_runtime.frames.live.SILENCE", 3)
    with opened("/dev/video77", backlog=99, format="yuyv422", size="96x32", rate=100) as source:
        wait_until(lambda: "trying again" in caplog.text)
        pictures = [
            next_frame(source).picture.whole() for _ in range(11)
        ]  # ten outlive their driver
    assert ("in time" if stalls else "No such device") in caplog.text
    assert {picture.shape for picture in pictures} == {(32, 96, 3)}
    assert np.abs(np.array(pictures) - np.array([203, 92, 44])).max() <= 3
