"""The record of each cycle, its alerts and its metrics, with a webhook on loopback."""

import json
import sys
import time
from http.server import BaseHTTPRequestHandler
from types import SimpleNamespace

import pytest
from prometheus_client.parser import text_string_to_metric_families

from edgecdl import Project
from edgecdl.fleet import run_cycle
from edgecdl.fleet.alerts import Alert, _lost_gpu
from edgecdl.model import inference
from edgecdl_runtime.errors import InputError
from tests.support import DUSK, configure, enrol, frames, run, run_json, send, serving


@pytest.fixture
def hook():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.received += [body] * (server.status == 200)
            self.send_response(server.status)
            self.send_header("Location", "/elsewhere")
            self.end_headers()

    with serving(Handler) as port:
        url = f"http://127.0.0.1:{port}/hooks/hunter2"
        yield (server := SimpleNamespace(received=[], status=200, url=url))


@pytest.fixture
def watched(host, hook):
    host.revoke("camera")
    return configure(host, monitoring={"webhook": hook.url})


def sent(hook):
    found, hook.received = hook.received, []
    return [[alert["kind"] for alert in message["alerts"]] for message in found]


def after_days(monkeypatch, days):
    then = time.time() + days * 24 * 3600
    monkeypatch.setattr(time, "time", lambda: then)


def test_an_alert_is_sent_once_again_after_a_week_and_afresh_if_it_returns(
    watched, hook, monkeypatch
):
    device, found = enrol(watched, "gate"), []
    for days, syncs in ((0, False), (3, False), (1, False), (7, False), (1, True), (3, False)):
        after_days(monkeypatch, days)
        if syncs:
            device.sync()
        run_cycle(watched)
        found += [sent(hook)]
    silent = [["device silent"]]
    assert found == [[], silent, [], silent, [], silent]


@pytest.mark.parametrize("status", [500, 302])
def test_what_was_not_delivered_is_sent_again_and_the_url_is_shown_nowhere(
    watched, hook, status, caplog
):
    send(enrol(watched, "gate", "<!channel>"), frames(3, 70, light=DUSK))
    watched, hook.status = configure(watched, gate={"max_doubt": 0.0}), status
    result = run("cycle", "--project", watched.folder)
    assert (result.exit_code, str(status) in result.stderr) == (3, True)
    hook.status = 200
    run_cycle(watched)
    assert "&lt;!channel&gt; needs labels" in hook.received[0]["text"]
    assert sent(hook) == [["needs labels"]]
    stored = b"".join(path.read_bytes() for path in watched.store.rglob("*.json"))
    assert "hunter2" not in result.output + caplog.text + stored.decode()


def test_a_cycle_that_fails_or_is_killed_leaves_a_record_and_an_alert(watched, hook, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("edgecdl.fleet.cycle.collect", lambda _: sys.exit())
        with pytest.raises(SystemExit):
            run_cycle(watched)
    run_cycle(watched)
    assert (sent(hook), run_json("alerts", "--project", watched.folder)) == ([["cycle failed"]], [])
    settings = watched.folder / "edgecdl.toml"
    settings.write_text('exchange = "/unplugged"\n' + settings.read_text())
    assert run("cycle", "--project", watched.folder).exit_code == 1
    errors = [found["error"] for found in run_json("cycles", "--project", watched.folder)]
    assert ("killed" in errors[0], errors[1], "unplugged" in errors[2]) == (True, None, True)
    with Project(watched.folder).writing():  # another cause is told too
        run("cycle", "--project", watched.folder)
    assert sent(hook) == [["cycle failed"]] * 2


def test_a_command_reads_the_alerts_and_its_failure_is_named(host):
    program = "import sys; open('told.txt', 'w').write(sys.stdin.read()); print('noise')"
    configure(host, monitoring={"command": [sys.executable, "-c", program]})
    assert run_json("alerts", "--test", "--project", host.folder) == {"sent": ["command"]}
    assert "This is a test" in (host.folder / "told.txt").read_text()
    configure(host, monitoring={"command": ["false", "hunter2"]})
    result = run("alerts", "--test", "--project", host.folder)
    assert (result.exit_code, result.stderr) == (
        1,
        "Error: monitoring.command failed (exit code 1)\n",
    )


@pytest.mark.parametrize("url", ["file:///hunter2", "hunter2", "https://me:a#hunter2@localhost/"])
def test_a_webhook_that_is_not_plain_http_is_refused_without_being_shown(host, url):
    (host.folder / "edgecdl.toml").write_text(f'monitoring.webhook = "{url}"')
    with pytest.raises(InputError, match=r"must begin with|%23") as caught:
        Project(host.folder)
    assert "hunter2" not in str(caught.value)


def test_each_cycle_writes_metrics_in_which_names_stay_text(host):
    send(enrol(host, "gate", 'a "b"} \\'), frames(3, 10))
    run_cycle(configure(host, monitoring={"metrics_file": "host.prom", "patience_hours": 0}))
    text = (host.folder / "host.prom").read_text()
    found = {
        (sample.name.removeprefix("edgecdl_host_"), *sorted(sample.labels.values())): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }
    assert found["device_waiting_samples", 'a "b"} \\', "gate", "project"] == 10
    assert found["cycle_success", "project"] == found["live_release", "project"] == 1
    assert found["alerts", "device silent", "project"] == 2
    assert run("metrics", "--project", host.folder).stdout == text


def test_another_camera_is_another_alert_and_another_count_is_not():
    texts = [f"camera cam{n}: rtsp://10.0.0.{n}: {m} frames" for n, m in ((1, 5), (1, 6), (2, 5))]
    first, again, other = (Alert("device problem", "gate", text).identity for text in texts)
    assert first == again != other


@pytest.mark.parametrize(
    ("used", "count"),
    [(["cpu"], 0), (["cpu", "cpu"], 0), (["cuda:0", "cpu"], 1), (["cpu", "cuda"], 0)],
)
def test_a_cycle_that_falls_back_to_the_cpu_is_an_alert(host, used, count):
    (version,) = host.log()
    rounds = (version.round.model_copy(update={"device": name, "batch": 1}) for name in used)
    history = [version.model_copy(update={"round": own}) for own in rounds]
    assert len(list(_lost_gpu([*history, version]))) == count


def test_a_gpu_that_torch_cannot_use_is_not_passed_over_in_silence(monkeypatch, caplog):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr(inference, "has_driver", lambda: True)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert (inference.choose_device("cpu").type, caplog.text) == ("cpu", "")
    assert (inference.choose_device(None).type, "finds no GPU" in caplog.text) == ("cpu", True)
