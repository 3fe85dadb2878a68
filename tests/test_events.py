"""The rule, the log, and delivery to a real Mosquitto and a webhook on loopback."""

import json
import random
import subprocess
import threading
import time
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler
from itertools import groupby
from urllib.parse import unquote

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgecdl_runtime import Device
from edgecdl_runtime.device.watching import watch
from edgecdl_runtime.events import log as event_log
from edgecdl_runtime.events.courier import Courier, webhook
from edgecdl_runtime.events.log import EventLog, read_events
from edgecdl_runtime.events.mqtt import Broker
from edgecdl_runtime.events.rule import Holder, Rule
from edgecdl_runtime.frames.files import Frame
from edgecdl_runtime.frames.sources import Files
from tests.support import frames, program, run, run_json, serving, wait_until, write_video
from tools.device.servers import broker, free_port, subscribed

RUNS = st.lists(st.tuples(st.sampled_from("abc"), st.integers(1, 14)), max_size=12)
RULES = st.builds(Rule, hold_seconds=st.integers(0, 6), hold_frames=st.integers(1, 6))


def events_of(rule, labels, state=None):
    """Frames come a second apart."""
    holder = Holder(rule, state)
    return [(at, label) for at, label in enumerate(labels) if holder.see(at, label, 1.0)]


@given(RULES, RUNS)
def test_a_label_is_an_event_only_once_it_has_held_and_always_then(rule, runs):
    labels = "".join(label * count for label, count in runs)
    events, window = events_of(rule, labels), max(rule.hold_frames, int(rule.hold_seconds) + 1)
    assert all(len(list(same)) == 1 for _, same in groupby(label for _, label in events))
    for at, label in events:
        seen = labels[max(at + 1 - window, 0) : at + 1]
        assert (len(seen), seen[0], seen[-1]) == (window, label, label)
        assert seen.count(label) >= 0.75 * window
    for end in range(window, len(labels) + 1):
        if len(set(labels[end - window : end])) == 1:
            assert [label for at, label in events if at < end][-1] == labels[end - 1]


@given(RULES, RUNS)
def test_each_run_of_an_instant_label_is_one_event_at_its_first_frame(rule, runs):
    labels = "".join(label * count for label, count in runs)
    starts = [at for at, label in enumerate(labels) if label == "c" != f" {labels}"[at]]
    events = events_of(rule.model_copy(update={"instant": ["c"]}), labels)
    assert [at for at, label in events if label == "c"] == starts


def test_a_label_that_flips_in_one_frame_of_ten_gives_one_event_for_each_change():
    draw, holder = random.Random(0), Holder(Rule())
    labels = [
        truth if draw.random() > 0.1 else other for truth, other in ["ab"] * 306 + ["ba"] * 306
    ]
    events = [(n, label) for n, label in enumerate(labels) if holder.see(n / 30, label, 1.0)]
    assert ([label for _, label in events], events[1][0] < 306 + 30) == (["a", "b"], True)


def test_an_unsure_frame_counts_for_no_label():
    holder = Holder(Rule(hold_seconds=0, hold_frames=1, min_confidence=0.8, instant=["b"]))
    assert [holder.see(0, *pair) for pair in [("a", 0.7), ("b", 0.7), ("a", 0.8)]] == [0, 0, 1]
    assert [holder.see(0, "b", confidence) for confidence in (0.9, 0.7, 0.9)] == [1, 0, 0]


def test_a_restart_during_an_instant_label_is_no_event():
    assert events_of(Rule(instant=["c"]), "ccac", state="c") == [(3, "c")]


def test_regions_that_rest_between_their_turns_count_in_every_frame(device, monkeypatch):
    """Two short stays, which together fill half of the time that a label must hold."""
    empty, car, rule = frames(0, 1, ["rows"])[0], frames(0, 1, ["checks"])[0], {"hold_seconds": 30}
    shown = [empty] * 33 + [car] * 7 + [empty] * 17 + [car] * 8 + [empty] * 3
    source = Files([])
    source._frames = (Frame("lot", 0, np.hstack([first] + [empty] * 79)) for first in shown)
    monkeypatch.setattr("edgecdl_runtime.device.watching.open_source", lambda *_: source)
    regions = {str(number): (number / 80, 0, (number + 1) / 80, 1) for number in range(80)}
    cameras = {"lot": {"source": "/dev/video0", "regions": regions}}
    settings = device.settings.change(device.state, cameras=cameras, events=rule)
    seen = list(watch(Device(device.state), settings.cameras, threading.Event()))
    assert len(seen) == 80 * len(shown)
    assert len({id(one.outcome) for one in seen}) < len(seen) / 10
    assert [event.label for event in read_events(device.state)] == ["rows"] * 80


def test_a_run_in_a_hurry_leaves_its_backlog_and_says_so(tmp_path, caplog):
    @contextmanager
    def slowly():
        yield lambda events: (time.sleep(0.1) or event for event in events)

    log, hurry = EventLog(tmp_path, ["hook"]), threading.Event()
    for number in range(1000):
        add(log, str(number))
    hurry.set()
    Courier("hook", slowly, log).close(hurry)
    assert (0 < len(log.waiting("hook")) < 1000, "the next run sends" in caplog.text) == (
        True,
        True,
    )


def add(log, label, region="A1"):
    values = {"previous": None, "confidence": 1.0, "unknown": False, "version": 1}
    return log.add(device="gate", camera="north", region=region, label=label, **values)


def test_the_log_is_bounded_and_outlasts_a_torn_line_with_every_regions_state(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(event_log, "FILE_EVENTS", 5)
    (tmp_path / "events").mkdir()
    add(log := EventLog(tmp_path, ["hook"]), "parked long ago", "B2")
    for number in range(21):
        add(log, str(number))
        log.write()
    log.deliver("hook", 20)
    log.write_deliveries()
    with (tmp_path / "events/newer.jsonl").open("ab") as file:
        file.write(b'{"number": 23, "i')
    add(log := EventLog(tmp_path, ["hook", "new"]), "last")
    log.write()
    assert [event.number for event in read_events(tmp_path)] == list(range(16, 24))
    assert [len(log.waiting(name)) for name in ("hook", "new")] == [3, 1]
    assert log.states()["north", "B2"].label == "parked long ago"


def test_events_wait_for_a_webhook_that_is_down_and_arrive_in_order(tmp_path, caplog):
    received, refusals = [], [503, 302]

    class Hook(BaseHTTPRequestHandler):
        def do_POST(self):
            label = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["label"]
            status = refusals.pop() if label == "2" and refusals else 200
            received.extend([(label, self.headers["Authorization"])] * (status == 200))
            self.send_response(status)
            self.end_headers()

    log = EventLog(tmp_path, ["hook"])
    with serving(Hook) as port:
        link = partial(webhook, f"http://me:hunter2@127.0.0.1:{port}/hunter2")
        with closing(Courier("hook", link, log)) as courier:
            for label in "12345":
                add(log, label)
            wait_until(lambda: len(received) == 5 and not courier.problem())
    assert received == [(label, "Basic bWU6aHVudGVyMg==") for label in "12345"]
    assert ("503" in caplog.text, "hunter2" in caplog.text) == (True, False)


def labels_in(messages):
    return [
        json.loads(found.payload)["label"] for found in messages if found.topic.endswith("events")
    ]


def retained(port, count):
    with subscribed(port, f"late {random.random()}") as messages:
        wait_until(lambda: len({found.topic for found in messages if found.payload}) >= count)
        return {found.topic: found.payload for found in messages if found.payload}


def test_events_outlast_a_brokers_restart_and_names_stay_text(tmp_path):
    port, odd, log = free_port(), 'a/#+ "ü"', EventLog(tmp_path, ["mqtt"])
    running = partial(broker, program("mosquitto"), tmp_path, port)
    places, cameras = [("north", "A1"), ("north", odd)], {"north": True}
    link = Broker(f"mqtt://127.0.0.1:{port}/site/1", "gate", places, log, cameras.copy).link
    with closing(Courier("mqtt", link, log)) as courier, ExitStack() as listening:
        with running("persistence true"):
            messages = listening.enter_context(subscribed(port, "owner"))
            add(log, "free", odd), add(log, "taken", "removed since")
            wait_until(lambda: len(labels_in(messages)) == 2 and not log.waiting("mqtt"))
        wait_until(courier.problem)
        waited = [add(log, str(number)).label for number in range(150)]
        with running("persistence true"):
            wait_until(lambda: labels_in(messages)[-1] == "149" and not log.waiting("mqtt"))
        assert list(dict.fromkeys(labels_in(messages))) == ["free", "taken", *waited]
        cameras["north"] = False
        with running():  # it has lost all that was retained
            found = retained(port, 6)
            courier.close()
            assert retained(port, 6)["site/1/gate/availability"] == "offline"
    sensors = [
        json.loads(text) for topic, text in found.items() if topic.startswith("homeassistant/")
    ]
    states = {sensor["name"]: found[sensor["state_topic"]] for sensor in sensors}
    assert states == {"north A1": "149", f"north {odd}": "free"}
    assert [found[part["topic"]] for part in sensors[0]["availability"]] == ["online", "offline"]


@pytest.mark.parametrize(("password", "delivered"), [("ab%2312", True), ("hunter2", False)])
def test_a_run_logs_and_sends_each_change_and_the_next_goes_on_from_there(
    device, tmp_path, password, delivered
):
    rows, checks = frames(0, 1, ["rows"])[0], frames(0, 1, ["checks"])[0]
    left, right = [rows] * 20 + [checks] + [rows] * 20, [rows] * 20 + [checks] * 21
    video = write_video(tmp_path / "lot.avi", list(map(np.hstack, zip(left, right, strict=True))))
    port, where, users = free_port(), ("--state", device.state), tmp_path / "users"
    subprocess.run([program("mosquitto_passwd"), "-c", "-b", users, "me", "ab#12"], check=True)
    regions = ("--region", "L=0,0,0.5,1", "--region", "R=0.5,0,1,1")
    run_json("device", "camera", "add", "lot", video, *regions, *where)
    shown = run("device", "configure", "--mqtt", f"mqtt://me:{password}@127.0.0.1:{port}", *where)
    with (
        broker(program("mosquitto"), tmp_path, port, f"password_file {users}"),
        subscribed(port, "owner") as messages,
    ):
        result = run("device", "run", *where)
        wait_until(lambda: len(labels_in(messages)) == 3 * delivered)
    assert (result.exit_code, "Not authorized" in result.stderr) == (0, not delivered)
    texts = [result.output, shown.output, *device.status().problems]
    assert (len(texts), unquote(password) in unquote("".join(texts))) == (3 - delivered, False)
    run_json("device", "configure", "--instant", "checks", "--mqtt", "", *where)
    run("device", "run", *where)
    found = [(e["region"], e["previous"], e["label"]) for e in run_json("device", "events", *where)]
    assert found[:4] == [
        ("L", None, "rows"),
        ("R", None, "rows"),
        ("R", "rows", "checks"),
        ("R", "checks", "rows"),
    ]
    assert found[4:] == [("L", "rows", "checks"), ("R", "rows", "checks"), ("L", "checks", "rows")]
