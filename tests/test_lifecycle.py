"""The states of versions, with no project. `test_fleet_model` does the same with real parts."""

from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from edgecdl.lifecycle import Lifecycle, Made, Publication


class Story:
    """Moves as a project makes them, starting from version 1, which is live."""

    def __init__(self):
        self.now = Lifecycle({1: Made(None, "day", False, False)}, 1, [])
        self.publish()

    def change(self, **changes):
        self.now = replace(self.now, **changes)
        return self

    def make(self, parent, domain, by_cycle):
        number = len(self.now.versions) + 1
        current = self.now.current if by_cycle and self.now.current != parent else number
        made = Made(parent, domain, by_cycle, adapted=by_cycle)
        return self.change(versions={**self.now.versions, number: made}, current=current)

    def learn(self, domain="day"):
        return self.make(self.now.current, domain, by_cycle=False)

    def adapt(self, domain="site"):
        return self.make(self.now.base, domain, by_cycle=True)

    def offer(self, version, devices, by_person):
        newest = self.now.newest
        release = newest.release + (newest.version != version) if newest else 1
        made = Publication(
            release=release,
            version=version,
            devices=devices,
            by_person=by_person,
            after=len(self.now.versions),
            time="",
            overruled=[name for name, own in self.now.rejected.items() if own == release],
        )
        return self.change(publications=[*self.now.publications, made])

    def publish(self, devices=None):
        return self.offer(self.now.current, devices, by_person=True)

    def cycle(self, domain="site", devices=None):
        return self.adapt(domain).offer(self.now.base, devices, by_person=False)

    def revert(self, version):
        return self.change(current=version)

    def states(self):
        return list(map(self.now.state, self.now.versions))

    def cause(self):
        return (wait := self.now.wait()) and wait.cause

    def offered(self):
        return [made.release for made in self.now.offers(range(100))]


def test_a_cycle_goes_past_a_draft_and_its_round_is_redone_if_that_is_published_after_all():
    story = Story().learn().cycle()
    assert (story.states(), story.now.current) == (["superseded", "draft", "live"], 2)
    assert (story.publish().now.state(3), story.now.withdrawn_round("site")) == ("superseded", None)


def test_a_round_that_a_kill_left_unpublished_is_pending_until_a_person_goes_back():
    story = Story().adapt().adapt("other")
    assert (story.states(), story.now.base) == (["live", "pending", "pending"], 3)
    assert story.revert(1).cause() == "reverted"
    assert story.publish().revert(3).states() == ["live", "withdrawn", "withdrawn"]
    assert (story.now.base, story.cause()) == (1, None)


def test_a_withdrawn_round_bars_its_own_domain_until_a_person_has_taught_it():
    story = Story().cycle().revert(1).learn().publish()
    assert [story.now.withdrawn_round(name) for name in ("site", "other")] == [2, None]
    assert story.learn("site").now.withdrawn_round("site") == 2
    assert story.publish().now.withdrawn_round("site") is None


def test_going_back_to_a_withdrawn_version_withdraws_the_one_that_took_its_place():
    story = Story().cycle().revert(1).publish().cycle("other").revert(2).publish()
    assert story.states() == ["superseded", "live", "withdrawn"]


def test_a_late_rollback_stops_the_releases_that_cycles_built_on_it():
    story = Story().cycle().cycle().change(rejected={"gate": 2})
    assert (story.cause(), story.now.state(3), story.offered()) == (
        "rolled back",
        "rolled back",
        [1],
    )
    assert (story.publish().cause(), story.offered()) == (None, [3])


def test_a_person_overrules_only_a_rollback_that_was_known():
    story = Story().learn().publish().publish().change(rejected={"gate": 2})
    assert story.cause() == "rolled back"
    assert story.publish().cycle().cause() is None
    assert story.change(rejected={"gate": 2, "other": 2}).cause() == "rolled back"


def test_a_round_after_a_revert_does_not_end_the_wait():
    story = Story().cycle(devices=["a"]).change(triers={"a": True}).revert(1).learn()
    assert (story.cause(), story.now.may_promote()) == ("reverted", False)


def test_a_withdrawal_outlasts_the_publication_of_an_older_draft():
    story = Story().learn().cycle().revert(1).publish().revert(2).publish()
    assert story.now.withdrawn_round("site") == 3


def test_a_clash_of_numbers_is_mended_only_if_nothing_else_is_in_doubt():
    story = Story().learn().publish().change(lost=2)
    assert story.now.needs_new_number()
    assert not story.change(rejected={"gate": 2}).now.needs_new_number()


def test_a_rollback_never_puts_a_withdrawn_release_back_on_offer():
    story = Story().cycle().revert(1).learn().publish().change(rejected={"gate": 3})
    assert story.offered() == [1]


def test_a_cycle_ends_only_its_own_trial_once_the_devices_have_run_it():
    assert not Story().learn().publish(["a"]).change(triers={"a": True}).now.may_promote()
    story = Story().cycle(devices=["a"])
    found = [story.change(triers=own).now.may_promote() for own in ({"a": False}, {}, {"a": True})]
    assert found == [False, False, True]
    assert (story.states(), story.offered()) == (["live", "on trial"], [1, 2])


MOVES = st.tuples(
    st.sampled_from(["learn", "publish", "revert", "cycle", "cycle", "killed", "rollback"]),
    st.integers(0, 99),
)


@settings(max_examples=400)
@given(st.lists(MOVES, max_size=25))
def test_a_cycle_adds_only_its_own_rounds_to_what_a_person_last_published(moves):
    story, meant, objectors, overruled = Story(), [1], set(), set()
    for move, number in moves:
        now = story.now
        if move == "learn":
            story.learn()
        elif move == "publish":
            meant, overruled = story.publish().now.lineage(now.current), overruled | objectors
        elif move == "revert":
            story.revert(1 + number % len(now.versions))
        elif move == "rollback":
            objectors.add((name := f"gate {number % 2}", now.newest.release))
            story.change(rejected={**now.rejected, name: now.newest.release})
        elif not now.wait():
            assert objectors <= overruled
            story.cycle() if move == "cycle" else story.adapt()
            meant.append(len(story.now.versions))
        assert story.now.lineage(story.now.base) == meant
