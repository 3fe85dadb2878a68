"""A real host and real devices, through any order of events. `EDGECDL_LONG=1` runs it at length."""

import os
import shutil
import tempfile
from collections import Counter
from contextlib import suppress
from itertools import count
from pathlib import Path
from unittest import mock

from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from edgecdl import Project, RefusedError
from edgecdl.fleet import publish, run_cycle
from edgecdl.fleet.alerts import alerts
from edgecdl.fleet.facts import lifecycle_of
from edgecdl_runtime.errors import InputError
from edgecdl_runtime.system import files
from tests.support import enrol, feed, frames, key_of, labels_of, write_domain

NAMES = ("a", "b")
SETTINGS = """exchange = "{}"
teacher.model = "none"
gate.enabled = false
learn = {{ epochs = 1, batch_size = 16 }}
adapt = {{ method = "ldaucid", epochs = 1, batch_size = 16 }}
ldaucid.confidence = 0.0
memory = {{ versions = 1000, replay_images = 30 }}
cycle.min_images = 12
monitoring.patience_hours = 0
"""


class Killed(BaseException):
    pass


class Fleet(RuleBasedStateMachine):
    """The oracle knows a version by its weights, since a restore uses numbers again."""

    def __init__(self, source, tally):
        super().__init__()
        self.root, self.tally, self.seeds = Path(tempfile.mkdtemp()), tally, count(100)
        folder = shutil.copytree(source, self.root / "project")
        shared = shutil.move(folder / "exchange", self.root / "share")
        (folder / "edgecdl.toml").write_text(SETTINGS.format(shared))
        self.host = Project(folder)
        self.devices = {name: enrol(self.host, name, name) for name in NAMES}
        self.frames, self.revoked = Counter(), set()
        self.labels = labels_of(self.host)
        self.lines = {}  # the versions that each release's model comes from, by its hash
        self.own = {}  # for each version of a cycle, which of the chosen was the last when it came
        self.chosen = [self.line(1)]  # those that people have published, and their ancestors
        self.since = {1: 0}  # for each release, which of those was the last when it went out
        self.rolled_back = {}  # by device, the same for the release that it rejected
        self.back_up()
        self.note()

    def teardown(self):
        for device in self.devices.values():
            device.close()
        shutil.rmtree(self.root)

    def line(self, number):
        records = map(self.host.versions.record, lifecycle_of(self.host).lineage(number))
        return [record.contents.backbone for record in records]

    def note(self):
        """Learn of new versions and releases. What a cycle publishes is judged at once."""
        for version in (found for found in self.host.log() if found.round.batch):
            self.own.setdefault(version.contents.backbone, len(self.chosen) - 1)
        for record in self.host.releases.records.items().values():
            self.lines[record.model] = self.line(record.version)
        for made in self.host.releases.publications():
            if made.release not in self.since:
                self.since[made.release] = len(self.chosen) - 1
                self.check(self.line(made.version), made.release)
                self.tally["releases of people" if made.by_person else "releases of cycles"] += 1

    def check(self, line, release):
        """It is what a person last published, and rounds that cycles have made since then."""
        last = self.chosen[since := self.since[release]]
        assert line[: len(last)] == last
        assert all(self.own.get(version) == since for version in line[len(last) :])

    @initialize()
    def start_with_a_release_of_a_cycle(self):
        self.watch("a")
        self.cycle(None)

    @rule()
    def learn(self):
        seed = next(self.seeds)
        folder = write_domain(self.root / str(seed), seed, per_class=3)
        with suppress(RefusedError):
            self.host.learn(folder, "a" if seed % 2 else "day", device="cpu", seed=seed)
        self.labels |= {key_of(path): path.parent.name for path in folder.rglob("*.png")}

    @rule(back=st.integers(0, 3), then_publish=st.booleans())
    def revert(self, back, then_publish):
        self.host.revert(max(self.host.versions.highest() - back, 1))
        if then_publish:
            self.publish()

    @rule()
    def publish(self):
        self.chosen.append(self.line(self.host.existing()))
        publish(self.host)
        self.note()

    @rule(name=st.sampled_from(NAMES))
    def watch(self, name):
        seed = next(self.seeds)
        self.sync(name)
        self.frames[name] += len(
            feed(self.devices[name], frames(seed, 60, light=0.6 - seed % 5 / 10))
        )
        self.sync(name)

    @rule(name=st.sampled_from(NAMES))
    def sync(self, name):
        installed = self.devices[name].sync().installed
        if installed and name in self.rolled_back:  # only if a person has published since
            assert len(self.chosen) - 1 > self.rolled_back.pop(name)

    @rule(name=st.sampled_from(NAMES))
    def roll_back(self, name):
        self.sync(name)
        release = self.devices[name].status().release
        with suppress(InputError):
            self.devices[name].rollback()
            self.rolled_back[name] = self.since[release]
            self.tally["rollbacks"] += 1

    @precondition(lambda self: not self.revoked)
    @rule()
    def revoke(self):
        self.host.revoke("b")
        self.revoked.add("b")
        self.kept_of_revoked = self.host.library.count("b")

    @rule()
    def back_up(self):
        shutil.rmtree(self.root / "backup", ignore_errors=True)
        shutil.copytree(self.host.folder, self.root / "backup")
        self.saved = dict(self.labels), self.host.library.count("b")

    @rule()
    def restore(self):
        """Labels and unpublished work since the backup are lost with the disk."""
        shutil.rmtree(self.host.folder)
        self.host = Project(shutil.copytree(self.root / "backup", self.host.folder))
        self.labels, self.kept_of_revoked = dict(self.saved[0]), self.saved[1]
        self.tally["restores"] += 1

    @rule(writes=st.none() | st.integers(0, 14), name=st.sampled_from(NAMES))
    def watch_and_cycle(self, writes, name):
        self.watch(name)
        self.cycle(writes)

    @rule(writes=st.none() | st.integers(0, 14))
    def cycle(self, writes):
        rename, done = files.rename, count()

        def dying(source, path):
            rename(source, path)
            if next(done) == writes:
                raise Killed

        try:
            with mock.patch.object(files, "rename", dying):
                result = run_cycle(self.host, device="cpu", seed=next(self.seeds))
        except Killed:
            self.tally["kills"] += 1
        else:
            self.check_that_no_wait_is_silent(result)
        self.note()

    def check_that_no_wait_is_silent(self, result):
        assert not result.error
        assert "failed" not in [decided.outcome for decided in result.decisions]
        found = alerts(self.host)
        told = {alert.kind for alert in found}
        if not result.decisions or lifecycle_of(self.host).pending:
            assert any("no round is run" in alert.text.lower() for alert in found)
            self.tally["waits"] += 1
        if "needs labels" in [decided.outcome for decided in result.decisions]:
            assert "needs labels" in told

    @invariant()
    def devices_run_only_what_a_person_published_and_rounds_of_cycles_on_that(self):
        for device in self.devices.values():
            line = self.lines[device.classifier.card.gmm.model]
            self.check(line, device.status(thorough=False).release)

    @invariant()
    def no_sample_counts_twice(self):
        for name in NAMES:
            assert self.host.inbox.count(name) <= self.frames[name]
            if sent := self.host.inbox.statistics(name):
                assert max(sent.count, sent.recent.counts.sum()) <= self.frames[name]
            rounds = [v.round for v in self.host.log() if v.round.batch and v.round.domain == name]
            assert sum(made.images + made.held_out for made in rounds) <= self.frames[name]

    @invariant()
    def no_label_is_lost_and_a_revoked_device_teaches_nothing(self):
        assert labels_of(self.host) == self.labels
        assert not self.revoked or self.host.library.count("b") == self.kept_of_revoked


def test_any_order_of_events_keeps_the_invariants(published):
    tally = Counter()
    examples, steps = (40, 40) if os.environ.get("EDGECDL_LONG") else (3, 12)
    limits = settings(
        max_examples=examples,
        stateful_step_count=steps,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate],
    )
    run_state_machine_as_test(lambda: Fleet(published, tally), settings=limits)
    print(dict(tally))
    assert tally["releases of cycles"]
