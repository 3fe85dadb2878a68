import json
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgecdl import Project, methods
from edgecdl.config import Cycle
from edgecdl.fleet import collect, publish, run_cycle
from edgecdl.fleet.pooling import shares
from edgecdl.fleet.streams import waiting_stream
from edgecdl.rounds.field import Field
from edgecdl.store.inbox import Inbox
from edgecdl.store.inputs import read_unlabelled
from edgecdl.store.library import Library
from edgecdl_runtime import Device
from edgecdl_runtime.exchange import Exchange
from edgecdl_runtime.formats.pack import Pack, Sample
from edgecdl_runtime.frames.images import encode
from edgecdl_runtime.system import files
from tests.support import (
    CLASSES,
    DUSK,
    SIZE,
    configure,
    enrol,
    feed,
    frames,
    load,
    program,
    run,
    run_json,
    send,
    write_domain,
)


def cycle(project):
    """Return the exit code, and what was decided for the one domain."""
    result = run("cycle", "--project", project.folder, "--device", "cpu", "--json")
    found = json.loads(result.stdout)
    return result.exit_code, found | next(iter(found["decisions"]), {})


def test_a_cycle_trains_only_on_enough_drift_and_its_release_reaches_the_devices(host):
    device = send(enrol(host, "gate"), frames(3, 30))
    code, found = cycle(host)
    assert (code, found["outcome"]) == (0, "too few images")
    send(device, frames(4, 60))
    code, found = cycle(host)
    assert (code, found["outcome"], found["published"], len(host.log())) == (0, "no drift", [], 1)
    send(device, frames(5, 150, light=DUSK))
    code, found = cycle(host)
    assert (code, found["outcome"], found["images"]) == (0, "accepted", 240)
    assert device.sync().installed == found["published"][0]["release"] == 2
    code, found = cycle(host)
    assert (code, found["images"], found["published"]) == (0, 0, [])
    (_, row) = run_json("fleet", "--project", host.folder)
    assert (row["release"], row["version"], row["backend"], row["drifted"]) == (2, 2, "cpu", False)


def test_devices_too_small_to_judge_alone_show_drift_together(host):
    for number in range(3):
        assert not send(enrol(host, f"d{number}"), frames(number, 30, light=DUSK)).status().drifted
    assert cycle(host)[1]["outcome"] == "accepted"


@pytest.mark.parametrize(("light", "outcome"), [(1, "no drift"), (DUSK, "accepted")])
def test_another_models_statistics_are_ignored_and_its_images_are_used(host, day, light, outcome):
    device = enrol(host, "late")
    host.learn(day, "day", device="cpu", epochs=1, seed=1)
    publish(host)
    feed(device, frames(3, 90, light=light))
    made = device.pack(host.folder / "made.pack")
    lying = made.manifest.statistics.model_copy(update={"peak": 0 if light == DUSK else 9})
    forged = Pack(made.manifest.model_copy(update={"statistics": lying}), made.samples)
    host.exchange().write("packs/late.pack", forged.to_bytes(device.enrolment))
    assert cycle(host)[1]["outcome"] == outcome


def test_the_class_mix_is_the_fields_and_not_the_buffers(host):
    device = enrol(host, "gate")
    device.settings.change(device.state, max_samples=90)
    skewed = frames(3, 60, CLASSES[1:], DUSK) + frames(4, 900, CLASSES[:1], DUSK)
    labels = feed(device := Device(device.state), skewed)
    device.sync()
    collect(host)
    state = load(host, 1)
    mix = Field.of(
        waiting_stream(host, {("gate", "main"): 90}, state.model), host.releases.gmms(1, state.gmm)
    ).mix
    expected = [labels.count(name) / 960 for name in CLASSES]
    np.testing.assert_allclose(mix / mix.sum(), expected, atol=0.01)


def test_so_is_that_of_every_later_domain_in_a_cycle(host, monkeypatch):
    send(enrol(host, "one", "a"), frames(2, 80, light=0.4))
    device = enrol(host, "two", "b")
    device.settings.change(device.state, max_samples=90)
    send(Device(device.state), frames(3, 60, CLASSES[1:], DUSK) + frames(4, 600, CLASSES[:1], DUSK))
    real, weights = methods.ADAPT["ldaucid+"], []
    monkeypatch.setitem(
        methods.ADAPT, "ldaucid+", lambda job: (weights.append(job.weights), real(job))
    )
    assert [found.version for found in run_cycle(host, device="cpu").decisions] == [2, 3, None]
    assert weights[1].max() > 8 * weights[1].min()


def test_recent_frames_count_once_however_many_packs_carry_them(host, tmp_path):
    device, packs = enrol(host, "gate"), []
    for seed in range(5):
        send(device, frames(seed, 3))
        device.sync()
        collect(host)
    for seed in range(5, 8):
        feed(device, frames(seed, 3))
        own = device.pack(path := tmp_path / f"{seed}.pack").manifest.statistics.recent
        packs += [path, path]
    assert 12 < host.inbox.statistics("gate").recent.counts.sum() <= 15
    by_hand = read_unlabelled(host, packs[::-1]).statistics["gate", "main"]
    assert (by_hand.count, by_hand.recent.counts.tolist()) == (9, own.counts.tolist())


def test_fleet_report_and_status_agree_before_and_after_a_new_release(host, tmp_path):
    device = send(enrol(host, "gate"), frames(3, 150, light=DUSK))
    for release, drifted in ((1, True), (2, False)):
        run_json("report", "-o", tmp_path / "report.html", "--project", host.folder)
        page, status = (tmp_path / "report.html").read_text(), device.status()
        row = run_json("fleet", "--project", host.folder)[1]
        assert (
            (row["release"], row["drifted"])
            == (status.release, status.drifted)
            == (release, drifted)
        )
        assert row["drift"] == pytest.approx(status.drift, abs=0.002)
        assert (f"release {release}</td>" in page, ">drifted<" in page) == (True, drifted)
        cycle(host)
        device.sync()


def test_a_site_gets_another_round_on_half_as_many_images_again(host, monkeypatch, tmp_path):
    device = send(enrol(host, "gate", "day"), frames(3, 70))
    monkeypatch.setattr("edgecdl.fleet.deciding.highest_drift", lambda *_: 0.0)
    assert cycle(host)[1]["outcome"] == "no drift"
    assert host.adapt(write_domain(tmp_path / "card", 4, per_class=70), "day").round.images == 189
    publish(host)
    assert cycle(host)[1]["outcome"] == "no drift"
    send(device, frames(5, 30))
    assert cycle(host)[1]["outcome"] == "accepted"


def test_a_site_in_doubt_needs_labels_and_nothing_is_published(host):
    send(enrol(host, "gate"), frames(3, 90, light=DUSK))
    code, found = cycle(configure(host, gate={"max_doubt": 0.0}))
    assert (code, found["outcome"], found["published"]) == (3, "needs labels", [])
    assert "edgecdl label export --domain field -n 30" in found["advice"][0]


def test_broken_cameras_are_flagged_and_change_nothing(host, published, tmp_path):
    (tmp_path / "clean").mkdir()
    clean = Project(shutil.copytree(published, tmp_path / "clean/project"))
    for project in (host, clean):
        send(enrol(project, "good"), frames(3, 90, light=DUSK))
    black = np.random.default_rng(0).integers(3, size=(200, SIZE, SIZE, 3), dtype=np.uint8)
    send(enrol(host, "black"), black)
    send(enrol(host, "frozen"), frames(4, 1) * 200)
    mad = enrol(host, "mad")  # its buffer lets anything through
    junk = Pack(
        mad.pack(tmp_path / "empty.pack").manifest,
        list(map(Sample, [*map(encode, black), b"junk"])),
    )
    host.exchange().write("packs/mad.pack", junk.to_bytes(mad.enrolment))
    flagged = run_cycle(host, device="cpu").collected.flagged
    assert {name: fault.split()[0] for name, fault in flagged.items()} == {
        "black": "black",
        "frozen": "frozen",
        "mad": "blank,",
    }
    run_cycle(clean, device="cpu")
    found, expected = (project.versions.record(2).contents for project in (host, clean))
    assert (found.backbone, found.head) == (expected.backbone, expected.head)


@given(st.dictionaries(st.text(max_size=2), st.integers(0, 5000), min_size=1), st.integers(1, 3000))
def test_no_device_floods_a_round(waiting, most):
    feeds = {(name, "main"): count for name, count in waiting.items()}
    taken = {name: count for (name, _), count in shares(feeds, Cycle(max_images=most)).items()}
    typical = np.median([count for count in waiting.values() if count] or [0])
    assert sum(taken.values()) <= most
    assert all(count <= min(waiting[name], max(2 * typical, 64)) for name, count in taken.items())
    assert bool(taken) == any(waiting.values())


def test_a_refusal_publishes_nothing_keeps_its_samples_and_leads_to_labelling(host, monkeypatch):
    monkeypatch.setattr("edgecdl.rounds.gate.judge_guard", lambda *_: ["No."])
    device = send(enrol(host, "gate"), frames(3, 80, CLASSES[:1], DUSK))
    code, found = cycle(host)
    assert (code, found["published"], found["advice"]) == (3, [], [])
    assert (cycle(host)[0], len(host.versions.refusals())) == (0, 1)
    send(device, frames(4, 20, CLASSES[:1], DUSK))
    code, found = cycle(host)
    assert (code, found["images"], device.sync().installed) == (3, 100, None)
    assert "edgecdl label export --domain field" in found["advice"][0]


@pytest.mark.parametrize("rolled_back", [False, True])
def test_a_release_goes_to_all_only_once_the_first_devices_have_run_it(host, rolled_back):
    first, other = send(enrol(host, "first"), frames(3, 90, light=DUSK)), enrol(host, "other")
    host = configure(host, publish={"first": ["first"]})
    cycle(host)
    send(other, frames(5, 90, light=0.15))  # no round may replace the trial, or build on it
    assert (first.sync().installed, cycle(host)[1]["decisions"]) == (2, [])
    feed(first, frames(4, 1) * 60)  # however still its scene
    if rolled_back:
        first.rollback()
    first.sync()
    cycle(host)
    assert other.sync().installed == (None if rolled_back else 2)


def test_a_cycle_does_not_build_on_a_persons_trial(host, day):
    enrol(host, "first")
    send(enrol(host, "other"), frames(3, 90, light=DUSK))
    host.learn(day, "day", device="cpu", epochs=1, seed=1)
    publish(host, ["first"])
    code, found = cycle(host)
    assert (code, found["decisions"], "on trial" in found["advice"][0]) == (0, [], True)
    host.revert(1)
    publish(host)
    assert cycle(host)[1]["published"] == [{"version": 3, "release": 4, "devices": None}]


def test_revoking_the_only_first_device_holds_releases_back_and_says_why(host):
    send(enrol(host, "other"), frames(3, 90, light=DUSK))
    host.revoke("camera")
    code, found = cycle(configure(host, publish={"first": ["camera"]}))
    assert (code, found["outcome"], "publish.first" in found["error"]) == (1, "accepted", True)


def test_drift_that_was_refused_and_has_passed_starts_no_more_rounds(host, monkeypatch):
    monkeypatch.setattr("edgecdl.rounds.gate.judge_guard", lambda *_: ["No."])
    device = send(enrol(host, "gate"), frames(3, 80, CLASSES[:1], DUSK))
    assert cycle(host)[0] == 3
    feed(device, frames(4, 300))
    made = device.pack(host.folder / "passing.pack")
    calm = made.manifest.statistics.model_copy(update={"peak": 0.0})
    later = Pack(made.manifest.model_copy(update={"statistics": calm}), made.samples)
    host.exchange().write("packs/later.pack", later.to_bytes(device.enrolment))
    assert cycle(host)[1]["outcome"] == "no drift"


def test_two_devices_share_a_round_however_much_one_sends():
    waiting = {("flood", "a"): 2000, ("flood", "b"): 2000, ("flood", "c"): 20, ("quiet", "a"): 100}
    assert shares(waiting, Cycle()) == dict(zip(waiting, [90, 90, 20, 100], strict=True))


class Killed(BaseException):
    pass


def test_a_cycle_killed_at_any_write_is_finished_by_the_next(host, tmp_path, monkeypatch):
    send(enrol(host, "gate"), frames(3, 70, light=DUSK))
    rename, kills = files.rename, []

    def dying(source, path):
        """Die after each kind of file's first write: so every step is redone from its middle."""
        rename(source, path)
        if (kind := (path.parent, path.suffix)) not in kills:
            kills.append(kind)
            raise Killed

    def dying_after(owner, name):
        real = getattr(owner, name)

        def call(*arguments):
            result = real(*arguments)
            if name not in kills:
                kills.append(name)
                raise Killed
            return result

        monkeypatch.setattr(owner, name, call)

    monkeypatch.setattr(files, "rename", dying)
    for step in (
        (Inbox, "add"),
        (Inbox, "tag"),
        (Inbox, "mark_used"),
        (Library, "save"),
        (Exchange, "remove"),
    ):
        dying_after(*step)
    for _ in range(30):
        try:
            run_cycle(Project(host.folder), device="cpu", epochs=1)
            break
        except Killed:
            continue
    monkeypatch.undo()
    assert len(kills) >= 12
    with Device(tmp_path / "gate") as device:
        device.sync()
        status = device.status()
    assert (status.version, status.buffer_samples) == (host.versions.current(), 0)
    assert host.versions.record(status.version).parent == 1
    assert host.inbox.waiting() == {}


def test_a_second_cycle_at_once_is_turned_away(host):
    with host.writing():
        result = run("cycle", "--project", host.folder)
    assert (result.exit_code, "another edgecdl process" in result.stderr) == (1, True)


def test_the_schedule_passes_systemds_check_and_its_cron_line_runs(host):
    folder = host.folder.rename(host.folder.with_name("50% 'off' $HOME"))
    found = run_json("schedule", "--every", "week", "--at", "3:30", "--project", folder)
    command = [program("systemd-analyze"), "verify", *found["units"]]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (result.returncode, "edgecdl" in result.stderr) == (0, False)
    assert "OnCalendar=Sun 03:30" in Path(found["units"][1]).read_text()
    *when, line = found["cron"].split(" ", 5)
    assert (when, "%" in line.replace(r"\%", "")) == (["30", "3", "*", "*", "0"], False)
    assert run(*shlex.split(line.replace(r"\%", "%"))[3:]).exit_code == 0
