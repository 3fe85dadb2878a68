import hashlib
import tempfile
from collections import Counter
from itertools import combinations
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edgecdl_runtime.device.allowance import Allowance, burst
from edgecdl_runtime.device.buffer import MAX_WAITING_PACKS, Buffer
from edgecdl_runtime.device.selection import OVERHEAD, ROLES, Candidate, Claim, Selection
from edgecdl_runtime.device.settings import MIB, Settings
from edgecdl_runtime.formats.pack import Condition, pack_name
from edgecdl_runtime.frames.thumbnails import CELLS, TOLERANCE, Gallery, alike
from tests.support import statistics_of

CONDITION = Condition(release=1, rejected=None, backend="cpu", problems=[])


def sample(scene, label="a", role="random", score=0.0, size=100):
    """Samples of one `scene` are near-duplicates."""
    random = np.random.default_rng(scene)
    cells = random.integers(-100, 100, CELLS).astype(np.int16) + int(score * TOLERANCE) % TOLERANCE
    image = b"%d %f " % (scene, score) + random.bytes(size)
    key, claim = hashlib.sha256(image).digest(), Claim(label, role, score)
    return Candidate(key, claim, "m", cells, len(image) + OVERHEAD, image=image)


def add(buffer, samples, model="m"):
    count = len(samples)
    statistics = {"main": statistics_of(np.ones((count, 2)), [0] * count, model)}
    return buffer.add(samples, statistics, Counter(main=count), "cpu")


def scenes(pack):
    return sorted(int(sample.image.split()[0]) for sample in pack.samples)


samples = st.builds(
    sample,
    st.integers(0, 40),
    st.sampled_from("aaabc"),
    st.sampled_from(ROLES),
    st.floats(0, 1),
    st.integers(0, 9000),
)


@given(st.lists(samples, min_size=10, max_size=60), st.integers(0, 12), st.floats(0, 0.15))
def test_a_selection_keeps_its_invariants(offered, most, mib):
    selection = Selection(Settings(max_samples=most, max_mib=mib))
    for new in offered:
        before = Counter(kept.claim.label for kept in selection.samples)
        selection.offer(new)
        after = Counter(kept.claim.label for kept in selection.samples)
        assert after.total() <= most
        assert selection.bytes == sum(kept.size for kept in selection.samples) <= mib * MIB
        pairs = combinations(selection.samples, 2)
        assert not any(a.claim.label == b.claim.label and alike(a.cells, b.cells) for a, b in pairs)
        assert all(after[label] >= max(after.values(), default=0) - 1 for label in before - after)


@settings(max_examples=15)
@given(st.lists(st.lists(samples, max_size=12), max_size=4))
def test_the_file_holds_what_a_selection_would_and_counts_every_frame(batches):
    limits = Settings(max_samples=5, max_mib=0.04)
    with tempfile.TemporaryDirectory() as folder:
        buffer, selection = Buffer(Path(folder), limits), Selection(limits)
        for batch in batches:
            add(buffer, batch)
            for new in batch:
                selection.offer(new)
        contents = buffer.contents()
        assert {kept.key for kept in contents.samples} == {kept.key for kept in selection.samples}
        assert contents.totals.frames == sum(map(len, batches))


def test_each_role_keeps_its_best_and_a_flood_spares_a_rare_class():
    selection = Selection(Settings(max_samples=8))
    rare = [sample(1000 + number, "rare") for number in range(2)]
    scores = np.random.default_rng(0).permutation(90) / 100
    flood = [sample(n, "belt", ROLES[n % 3], score) for n, score in enumerate(scores)]
    for new in (*rare, *flood):
        selection.offer(new)
    best = [sorted(flood[turn::3], key=lambda found: found.claim.score)[:2] for turn in range(3)]
    assert set(selection.samples) == {*rare, *best[0], *best[1], *best[2]}


def test_a_gallery_forgets_what_was_matched_longest_ago():
    gallery, (belt, first, second) = Gallery(2), (sample(scene).cells for scene in range(3))
    assert [gallery.admit(cells) for cells in (belt, first, belt + 3, second)] == [1, 1, 0, 1]
    assert (gallery.has(belt), gallery.has(first)) == (True, False)


@given(st.integers(0, 2**32))
def test_a_gallery_of_a_fixed_camera_finds_what_comparing_with_each_would(seed):
    random, gallery, kept = np.random.default_rng(seed), Gallery(60), []
    for _ in range(60):
        cells = np.zeros(CELLS, np.int16)
        cells[random.integers(6, size=2)] = random.integers(-25, 25, 2)
        assert gallery.has(cells) == any(alike(cells, other) for other in kept)
        gallery.add(cells)
        kept.append(cells)


def test_packed_samples_give_way_to_new_ones_and_a_receipt_frees_the_rest(tmp_path):
    buffer = Buffer(tmp_path, Settings(max_samples=4))
    add(buffer, [sample(scene) for scene in range(4)])
    name = pack_name(buffer.seal("camera", CONDITION, by_hand=False).manifest)
    add(buffer, [sample(scene) for scene in range(10, 13)])
    assert scenes(buffer.waiting_pack(name)) == [3]
    buffer.acknowledge({name})
    assert scenes(buffer.seal("camera", CONDITION, by_hand=True)) == [10, 11, 12]


def test_while_too_many_packs_wait_the_buffer_keeps_its_samples(tmp_path):
    buffer = Buffer(tmp_path, Settings())
    packs = []
    for scene in range(MAX_WAITING_PACKS + 2):
        add(buffer, [sample(scene)])
        packs.append(buffer.seal("camera", CONDITION, by_hand=False))
    assert [len(pack.samples) for pack in packs[-3:]] == [1, 0, 0]
    buffer.acknowledge({pack_name(packs[0].manifest)})
    late = buffer.seal("camera", CONDITION, by_hand=False)
    assert (len(late.samples), late.manifest.statistics.count) == (2, 2)


def test_a_new_model_restarts_the_statistics_and_keeps_the_samples(tmp_path):
    buffer = Buffer(tmp_path, Settings())
    add(buffer, [sample(1), sample(2)], model="old")
    contents = add(buffer, [sample(3)], model="new").contents
    assert (contents.statistics["main"].model, contents.statistics["main"].count) == ("new", 1)
    assert len(contents.samples) == 3


def written():
    return int(Path("/proc/thread-self/io").read_text().split()[3])  # the line "wchar: N"


@pytest.mark.parametrize("size", [300, 3000, 40_000])
def test_the_bytes_really_written_and_stored_stay_under_the_caps(tmp_path, size):
    limits, start = Settings(max_mib=0.5, daily_mib=16), written()
    for turn in range(60):  # a restart earns nothing
        scores = np.random.default_rng(turn).random(10) / (turn + 1)
        offered = [sample(10 * turn + n, score=score, size=size) for n, score in enumerate(scores)]
        add(Buffer(tmp_path, limits), offered)
    assert 0.1 * burst(limits) < written() - start <= burst(limits)
    assert (tmp_path / "buffer.sqlite").stat().st_size <= (limits.max_mib + 0.05) * MIB


@given(st.lists(st.tuples(st.floats(0, 6 * 3600), st.booleans()), min_size=1, max_size=30))
def test_no_day_exceeds_the_allowance_however_the_machine_restarts(steps):
    limits, allowance, now, uptime, writes = Settings(daily_mib=100), Allowance(), 0, 0, []
    for seconds, restarted in steps:
        now, uptime = now + seconds, seconds / 2 if restarted else uptime + seconds
        allowance = allowance.at(uptime, limits)
        writes.append((now, burst(limits) - allowance.spent))
        allowance = allowance.plus(writes[-1][1])
        assert sum(size for when, size in writes if when >= now - 24 * 3600) <= 100.001 * MIB


def test_the_allowance_comes_back_within_a_day():
    spent = Allowance(spent=burst(Settings()), uptime=50)
    assert spent.at(50 + 24 * 3600, Settings()).spent == 0


def test_large_statistics_never_starve_the_samples(tmp_path, monkeypatch):
    """Hourly packs, with statistics that would take the day's writes several times over."""
    buffer, clock, random = Buffer(tmp_path, Settings(daily_mib=32)), [0], np.random.default_rng(0)
    monkeypatch.setattr(
        "edgecdl_runtime.device.buffer.time", SimpleNamespace(monotonic=lambda: clock[0])
    )
    large, packs = statistics_of(random.random((2, 128)), [0, 1], classes=300), []
    for hour in range(72):
        clock[0] += 3600
        buffer.add([sample(hour)], {"main": large}, Counter(main=2), "cpu")
        packs.append(buffer.seal("camera", CONDITION, by_hand=False))
        buffer.acknowledge({pack_name(packs[-1].manifest)})
    assert ([len(pack.samples) for pack in packs], buffer.contents().totals.frames) == (
        [1] * 72,
        144,
    )
    assert any(pack.manifest.statistics for pack in packs[-24:])
