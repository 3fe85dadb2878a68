"""Pictures that have not changed are passed over only when asked, and only for a while."""

import json

import numpy as np
import pytest

from edgecdl_runtime.device.probation import FRAMES
from edgecdl_runtime.device.repeats import TURN, differ_by_noise
from edgecdl_runtime.device.settings import Camera
from edgecdl_runtime.device.watching import _skips
from edgecdl_runtime.frames.images import prepare
from tests.support import SIZE, frames, run, run_json, write_video
from tests.test_small_marks import part


@pytest.fixture
def runs(device, monkeypatch):
    """The number of pictures in each of the model's runs."""
    backend, counts = device.classifier.backend, []
    real = backend.run
    monkeypatch.setattr(backend, "run", lambda images: counts.append(len(images)) or real(images))
    return counts


def noisy(frame, random):
    return (frame + random.normal(0, 2, frame.shape)).clip(0, 255).astype(np.uint8)


@pytest.mark.parametrize(("side", "size", "mark"), [(448, 112, 4), (1080, 224, 6), (224, 224, 1)])
def test_a_small_mark_is_a_change_and_noise_and_flicker_are_not(side, size, mark):
    random = np.random.default_rng(0)
    sound, *others = (prepare(part(random, side, m), size) for m in [0, *[0, mark] * 8])
    assert [differ_by_noise(sound, other) for other in others] == [True, False] * 8


def test_a_faint_stain_a_change_of_light_and_a_creeping_one_are_changes(device, runs):
    flat = np.full((SIZE, SIZE, 3), 100, np.uint8)
    stained = flat.copy()
    stained[:16, :16, 0] += 7
    assert [differ_by_noise(flat, other) for other in (stained, flat + 7)] == [False, False]
    for step in range(13):
        device.predict(flat + step, skip_unchanged=True)
    assert sum(runs) == 3


def test_another_texture_is_a_change_though_each_cell_keeps_its_colour():
    stripes = np.tile(np.uint8([28, 228])[:, None, None], (SIZE // 2, SIZE, 3))
    assert not differ_by_noise(stripes, np.full_like(stripes, 128))


def test_a_repeated_answer_does_not_count_towards_a_releases_probation(device):
    (frame,) = frames(0, 1)
    for _ in range(FRAMES + 1):
        device.predict(frame, skip_unchanged=True)
    assert device._running._watch is not None


def test_changed_regions_never_wait_and_the_others_take_turns(device, runs):
    random, tiles = np.random.default_rng(0), list(frames(0, TURN))
    boxes = [(n * len(tiles[0]), 0, (n + 1) * len(tiles[0]), len(tiles[0])) for n in range(TURN)]

    def classified():
        runs.clear()
        frame = noisy(np.hstack(tiles), random)
        found = device.predict_regions(frame, boxes, skip_unchanged=True)
        count, expected = sum(runs), device.classifier.predict_regions(frame, boxes)
        assert [one.label for one in found] == [one.label for one in expected]
        return count

    assert [classified() for _ in range(4)] == [TURN, 1, 1, 1]
    tiles[:3] = tiles[1:4]
    assert [classified(), classified()] == [3 + 1, 1]


def test_cameras_are_kept_apart_and_nothing_is_skipped_unasked(device, runs):
    for _ in range(3):
        for camera, frame in zip(("north", "south"), frames(0, 2), strict=True):
            device.predict(frame, camera=camera, skip_unchanged=True)
    assert sum(runs) == 2
    device.predict(frame, camera="south")
    assert (sum(runs), device.status().frames) == (3, 7)


def test_a_new_release_answers_at_once(device, project, tmp_path):
    (frame,) = frames(0, 1)
    before = device.predict(frame, skip_unchanged=True)
    for name in ("first", "second"):
        project.export(tmp_path / f"{name}.edgecdl")
    device.install(tmp_path / "second.edgecdl")
    assert device.predict(frame, skip_unchanged=True) is not before


def test_the_option_reaches_a_run_and_its_unit(device, tmp_path):
    random, where = np.random.default_rng(0), ("--state", device.state)
    video = write_video(tmp_path / "still.mov", [noisy(frames(0, 1)[0], random) for _ in range(9)])
    for option, expected in (([], 9), (["--skip-unchanged"], 1)):
        lines = run("device", "run", video, *option, *where, "--json").stdout.splitlines()
        assert (len(lines), len({json.loads(line)["confidence"] for line in lines})) == (
            9,
            expected,
        )
    run_json("device", "camera", "add", "north", "/dev/video0", *where)
    run_json("device", "units", "--skip-unchanged", *where)
    assert "--skip-unchanged" in next(device.state.glob("units/*run*")).read_text()


@pytest.mark.parametrize(
    ("source", "regions", "asked", "expected"),
    [
        ("/dev/video0", 9, None, True),
        ("/dev/video0", 9, False, False),
        ("/dev/video0", 8, None, False),
        ("clip.mp4", 9, None, False),
    ],
)
def test_only_a_crowded_live_camera_skips_by_default(device, source, regions, asked, expected):
    camera = Camera(source=source, regions={str(n): (0, 0, 1, 1) for n in range(regions)})
    assert _skips(device, camera, asked) is expected
