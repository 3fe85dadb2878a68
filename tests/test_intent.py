"""A fleet runs what its owner meant, whatever happens between cycles and during them."""

import shutil
import threading

import pytest
import torch

from edgecdl import Project, methods
from edgecdl.fleet import collect, publish, rekey, roster, run_cycle
from edgecdl.fleet.alerts import alerts
from edgecdl_runtime import Device
from edgecdl_runtime.errors import FormatError, InputError
from edgecdl_runtime.exchange import INDEX
from tests.support import DUSK, configure, enrol, frames, labels_of, run_json, send, write_domain


def cycle(project):
    return run_cycle(project, device="cpu", epochs=1)


def outcomes(project):
    decisions = cycle(project).decisions
    return {found.domain: found.outcome for found in decisions if found.images}


def kinds(project):
    return [alert.kind for alert in alerts(project)]


def drifted(project, name, domain=None, seed=3):
    return send(enrol(project, name, domain), frames(seed, 80, light=DUSK))


def during_training(monkeypatch, action):
    """Act from another thread, as from another terminal, while the first round trains."""
    real, actions = methods.ADAPT["ldaucid+"], [action]

    def train(job):
        if actions:
            (thread := threading.Thread(target=actions.pop())).start()
            thread.join()
        real(job)

    monkeypatch.setitem(methods.ADAPT, "ldaucid+", train)


def test_a_draft_stays_current_and_unpublished_while_cycles_go_on(host):
    device = drifted(host, "gate")
    host.rename_class("rows", "EXPERIMENT")
    result = cycle(host)
    device.sync()
    assert (device.status().version, host.log()[-1].parent, host.versions.current()) == (3, 1, 2)
    assert "EXPERIMENT" not in device.classifier.card.classes
    assert "Version 2 is not published" in result.advice[0]
    states = [entry["state"] for entry in run_json("log", "--project", host.folder)]
    assert states == ["superseded", "draft", "live"]


def test_a_withdrawn_version_is_neither_published_by_a_look_nor_made_again(host):
    device = drifted(host, "gate")
    cycle(host)
    host.revert(1)
    send(device, frames(4, 80, light=0.4))
    assert (outcomes(host), kinds(host)) == ({}, ["waiting"])
    publish(host)
    host.revert(2)
    assert (outcomes(host), kinds(host)) == ({"field": "needs labels"}, ["needs labels", "waiting"])
    device.sync()
    assert (device.status().version, len(host.log())) == (1, 2)


def test_a_rollback_holds_even_if_a_cycle_has_built_on_the_release_before_it_hears(host):
    undoing, other, late = enrol(host, "undoing"), enrol(host, "other"), enrol(host, "late")
    host.rename_class("rows", "OOPS")
    publish(host)
    undoing.sync()
    undoing.rollback()
    other.sync()
    send(other, frames(3, 80, light=DUSK))
    assert cycle(host).published[0].release == 3
    assert undoing.sync().installed is None
    for _ in range(2):
        assert (outcomes(host), "rolled back" in kinds(host)) == ({}, True)
        assert [device.sync().installed for device in (undoing, late)] == [None, None]
    publish(host)
    assert [device.sync().installed for device in (undoing, late)] == [3, 3]


def test_a_rollback_outlasts_a_reflash_and_a_second_one_outlasts_an_overrule(host, tmp_path):
    first, second = enrol(host, "first"), enrol(host, "second")
    host.rename_class("rows", "OOPS")
    publish(host)
    first.sync(), second.sync(), first.rollback(), first.sync(), cycle(host)
    assert Device.init(tmp_path / "new", tmp_path / "first.json").sync().installed == 1
    cycle(host)
    assert "rolled back" in kinds(host)
    publish(host)
    assert "rolled back" not in kinds(host)
    second.rollback(), second.sync(), cycle(host)
    assert "rolled back" in kinds(host)
    assert publish(host, again=True).release == second.sync().installed == 3


@pytest.mark.parametrize("was_published", [False, True])
def test_a_bundle_that_devices_get_by_hand_counts_only_where_nothing_is_published(
    host, tmp_path, was_published
):
    device = enrol(host, "gate")
    if not was_published:
        host.releases.set_publications([])
    host.rename_class("rows", "lines")
    device.install(host.export(tmp_path / "by hand.edgecdl").path)
    send(device, frames(3, 80, light=DUSK))
    cycle(host)
    expected = ([None, 1], ["waiting"]) if was_published else ([None, 1, 2], [])
    assert ([version.parent for version in host.log()], kinds(host)) == expected


def test_a_cycle_trains_on_no_label_that_only_a_draft_has(host, tmp_path, monkeypatch):
    drifted(host, "gate")
    before = labels_of(host)
    draft = configure(host, gate={"enabled": False})
    draft.learn(write_domain(tmp_path / "try", 9, per_class=8), "day", epochs=1)
    real, replayed = methods.ADAPT["ldaucid+"], set()

    def train(job):
        replayed.update(job.replay.images.keys.tolist())
        real(job)

    monkeypatch.setitem(methods.ADAPT, "ldaucid+", train)
    cycle(host)
    assert set() < replayed <= before.keys()
    assert len(labels_of(host)) == len(before) + 24


def test_a_device_that_is_revoked_during_its_round_leaves_no_trace(host, monkeypatch):
    drifted(host, "stolen", "a"), drifted(host, "good", "b", seed=4)
    during_training(monkeypatch, lambda: Project(host.folder).revoke("stolen"))
    assert outcomes(host) == {"a": "failed", "b": "accepted"}
    assert (host.library.count("stolen"), host.log()[-1].parent) == (0, 1)


def test_a_round_on_a_version_that_is_withdrawn_meanwhile_is_not_published(host, monkeypatch):
    host.rename_class("rows", "OOPS")
    publish(host)
    device, other = drifted(host, "gate"), Project(host.folder)
    during_training(monkeypatch, lambda: (other.revert(1), publish(other)))
    assert (cycle(host).published, cycle(host).published) == ([], [])
    device.sync()
    assert (device.status().version, host.versions.current(), len(host.log())) == (1, 1, 3)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("CUDA out of memory"), KeyError("odd")])
def test_a_domain_that_fails_costs_the_others_nothing(host, monkeypatch, error):
    drifted(host, "one", "a"), drifted(host, "two", "b", seed=4)
    real, errors = methods.ADAPT["ldaucid+"], [error]

    def train(job):
        if errors:
            raise errors.pop()
        real(job)

    monkeypatch.setitem(methods.ADAPT, "ldaucid+", train)
    assert outcomes(host) == {"a": "failed", "b": "accepted"}
    (alert,) = alerts(host)
    assert ("KeyError" if isinstance(error, KeyError) else "batch_size") in alert.text


def restore(project, backup):
    shutil.rmtree(project.folder)
    return Project(shutil.copytree(backup, project.folder))


def test_a_restore_brings_no_revoked_device_back(host, tmp_path):
    shared = shutil.copytree(host.folder / "exchange", tmp_path / "share")
    (host.folder / "edgecdl.toml").write_text(f'exchange = "{shared}"')
    gone = drifted(host := Project(host.folder), "gone")
    collect(host)
    backup = shutil.copytree(host.folder, tmp_path / "backup")
    host.revoke("gone")
    send(gone, frames(4, 80, light=DUSK))
    cycle(host := restore(host, backup))
    assert ("gone" in host.devices.admitted(), host.inbox.waiting(), len(host.log())) == (
        False,
        {},
        1,
    )


def test_a_restored_host_waits_for_its_owner_and_a_reused_number_is_replaced(host, tmp_path):
    device = drifted(host, "gate")
    backup = shutil.copytree(host.folder, tmp_path / "backup")
    cycle(host)
    device.sync()
    host = restore(host, backup)
    device.sync()
    assert (outcomes(host), "restore" in alerts(host)[0].text) == ({}, True)
    with pytest.raises(InputError, match="finish the restore"):
        rekey(host)

    host = restore(host, backup)
    host.remove_class("rows")
    assert (publish(host).release, "another model" in device.sync().problems[0]) == (2, True)
    assert cycle(configure(host, cycle={"min_images": 999})).published[0].release == 3
    assert (device.sync().installed, len(device.classifier.card.classes)) == (3, 2)


def test_devices_follow_a_new_key_and_then_refuse_the_old_one(host, tmp_path):
    online, offline = send(enrol(host, "online"), frames(0, 9)), enrol(host, "offline")
    running = Device(online.state)  # another process, which never syncs
    thief = Project(shutil.copytree(host.folder, tmp_path / "thief"))
    forged = thief.export(tmp_path / "forged.edgecdl").path
    rekey(host), rekey(host)
    assert online.sync().problems == []
    with pytest.raises(FormatError, match="has been replaced"):
        running.install(forged)
    rekey(thief)
    assert "has been replaced" in online.sync(thief.folder / "exchange").problems[0]

    online.sync()
    collect(host)
    problems = {row.device: row.problems for row in roster(host) if row.problems}
    assert (list(problems), host.inbox.count("online")) == (["offline"], 9)
    offline.install(host.releases.bundle(1))
    reflashed = Device.init(tmp_path / "new", tmp_path / "online.json")
    assert reflashed.sync().installed == Device(offline.state).status().release == 1
    again = Device.init(online.state, tmp_path / "online.json")
    assert len({d.enrolment.project_key for d in (again, offline, reflashed)}) == 1


def test_a_backup_from_before_a_new_key_leaves_the_exchange_alone(host, tmp_path):
    old = (host.store / "key.json").read_bytes()
    rekey(host)
    index = host.exchange().read(INDEX, 2**20)
    (host.store / "key.json").write_bytes(old)
    for action in (publish, collect, rekey):
        with pytest.raises(InputError, match="later backup"):
            action(host)
    assert host.exchange().read(INDEX, 2**20) == index
