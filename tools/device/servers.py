"""A real RTSP server and a real MQTT broker on loopback, for the benchmarks and the tests."""

import getpass
import json
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fractions import Fraction
from itertools import cycle
from pathlib import Path
from typing import Any

import av
from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion

from edgecdl_runtime.frames.images import Pixels


@dataclass(frozen=True)
class Message:
    topic: str
    payload: str
    retained: bool
    uptime: float


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def rtsp_server(program: str, folder: Path, port: int, user: str, password: str) -> Iterator[None]:
    """Run MediaMTX."""
    rights = [{"action": "publish"}, {"action": "read"}]
    config = {
        "rtspAddress": f"127.0.0.1:{port}",
        "rtspTransports": ["tcp"],
        **dict.fromkeys(("rtmp", "hls", "webrtc", "srt"), False),
        "authInternalUsers": [{"user": user, "pass": password, "permissions": rights}],
        "paths": {"all_others": {}},
    }
    (folder / "mediamtx.yml").write_text(json.dumps(config))
    with _serving([program], folder, port):
        yield


@contextmanager
def broker(program: str, folder: Path, port: int, *more: str) -> Iterator[None]:
    """Run Mosquitto, with `more` lines in its configuration."""
    lines = [f"user {getpass.getuser()}", f"listener {port} 127.0.0.1", "allow_anonymous true"]
    (folder / "mosquitto.conf").write_text("\n".join([*lines, *more, ""]))
    with _serving([program, "-c", "mosquitto.conf"], folder, port):
        yield


@contextmanager
def streaming(url: str, show: Callable[[], Pixels], rate: int, **options: str) -> Iterator[None]:
    """Publish what `show` gives as H.264, with a key frame each second."""
    stopping, settings = threading.Event(), {"tune": "zerolatency", "g": str(rate), **options}

    def publish() -> None:
        tcp = {"rtsp_transport": "tcp"}
        with suppress(av.FFmpegError), av.open(url, "w", format="rtsp", options=tcp) as output:
            (height, width), due = show().shape[:2], time.monotonic()
            stream = output.add_stream("libx264", rate, settings, width=width, height=height)
            while not stopping.wait(max((due := due + 1 / rate) - time.monotonic(), 0)):
                output.mux(stream.encode(av.VideoFrame.from_ndarray(show(), "rgb24")))

    with _in_a_thread(publish, stopping):
        yield


@contextmanager
def replaying(url: str, video: Path, rate: int) -> Iterator[None]:
    """Publish a video over and over, as it is encoded. It must have no B-frames."""
    stopping, tcp = threading.Event(), {"rtsp_transport": "tcp"}

    def publish() -> None:
        with av.open(video) as source, av.open(url, "w", format="rtsp", options=tcp) as output:
            stream = output.add_stream_from_template(source.streams.video[0])
            packets = [bytes(packet) for packet in source.demux() if packet.size]
            for number, data in enumerate(cycle(packets)):
                packet = av.Packet(data)
                packet.stream, packet.time_base = stream, Fraction(1, rate)
                packet.pts = packet.dts = number
                output.mux(packet)
                if stopping.wait(1 / rate):
                    return

    with _in_a_thread(publish, stopping):
        yield


@contextmanager
def subscribed(port: int, name: str) -> Iterator[list[Message]]:
    """Gather every message. A broker that has persistence keeps them over its restart."""
    messages: list[Message] = []
    client, ready = (
        Client(CallbackAPIVersion.VERSION2, name, clean_session=False),
        threading.Event(),
    )

    def note(_client: Client, _data: Any, found: Any) -> None:
        payload = found.payload.decode()
        messages.append(Message(found.topic, payload, bool(found.retain), time.monotonic()))

    client.on_message, client.on_subscribe = note, lambda *_: ready.set()
    client.on_connect = lambda *_: client.subscribe("#", qos=1)
    client.reconnect_delay_set(0.1, 0.1)
    client.connect("127.0.0.1", port)
    client.loop_start()
    try:
        ready.wait(30)
        yield messages
    finally:
        client.disconnect()
        client.loop_stop()


@contextmanager
def _in_a_thread(work: Callable[[], None], stopping: threading.Event) -> Iterator[None]:
    (thread := threading.Thread(target=work, daemon=True)).start()
    try:
        yield
    finally:
        stopping.set()
        thread.join()


@contextmanager
def _serving(command: Sequence[str], folder: Path, port: int) -> Iterator[None]:
    quiet = subprocess.DEVNULL
    with subprocess.Popen(command, cwd=folder, stdout=quiet, stderr=quiet) as server:
        try:
            while not is_listening(port):
                if server.poll() is not None:
                    raise RuntimeError(f"{command[0]} did not start")
                time.sleep(0.02)
            yield
        finally:
            server.terminate()
