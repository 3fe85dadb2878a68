"""A fixed camera, whose pictures differ by a few pixels or not at all."""

import numpy as np
import pytest
import torch
from PIL import Image

from edgecdl.data.duplicates import copies, one_of_each
from edgecdl.data.sets import Images
from edgecdl.fleet import collect
from edgecdl_runtime.frames.images import prepare
from edgecdl_runtime.frames.thumbnails import Gallery, alike, thumbnail
from tests.support import enrol, new_project, send, sets_of


def part(random, side=448, mark=0):
    """A bright plate on a dark belt, with sensor noise, flicker and perhaps a dark mark."""
    plane = np.full((side, side), 40.0)
    plane[side // 8 : -side // 8, side // 8 : -side // 8] = 190
    x, y = random.integers(side // 4, 3 * side // 4 - mark, 2)
    plane[y : y + mark, x : x + mark] = 90
    noisy = plane * random.uniform(0.99, 1.01) + random.normal(0, 3, plane.shape)
    return noisy.clip(0, 255).astype(np.uint8)


@pytest.mark.parametrize(("side", "size", "mark"), [(448, 112, 4), (1080, 224, 8), (224, 224, 1)])
def test_a_mark_that_the_model_can_see_makes_another_picture_and_noise_does_not(side, size, mark):
    random = np.random.default_rng(0)
    sound, *others = (thumbnail(prepare(part(random, side, m), size)) for m in [0, *[0, mark] * 8])
    assert [alike(sound, other) for other in others] == [True, False] * 8


def test_pictures_that_a_model_tells_apart_are_never_duplicates():
    random = np.random.default_rng(0)
    images = Images.of(torch.tensor(np.stack([prepare(part(random), 64) for _ in range(4)])))

    def classify(some):
        return (some.keys == images.keys[2]).long()

    assert one_of_each(images, classify).tolist() == [True, False, True, False]
    assert copies(images[1:], images[:1], classify).tolist() == [True, False, True]
    gallery, (cells,) = Gallery(4), images.thumbnails()
    assert list(map(gallery.admit, cells, "aaba")) == [True, False, True, False]


def test_a_class_that_is_one_scene_has_guard_images_too(tmp_path):
    random = np.random.default_rng(0)
    for name, mark in (("sound", 0), ("marked", 6)):
        (tmp_path / "line" / name).mkdir(parents=True)
        for number in range(20):
            Image.fromarray(part(random, 128, mark)).save(tmp_path / f"line/{name}/{number}.png")
    project = new_project(tmp_path / "project")
    project.learn(tmp_path / "line", "line", epochs=1)
    assert sets_of(project).guard().labels.bincount(minlength=2).min() >= 3


def test_a_marked_a_still_and_a_flat_scene_reach_the_host_and_none_is_called_broken(host):
    random = np.random.default_rng(0)
    scenes = {
        "marked": [part(random, 128, 4 * (number % 5 == 4)) for number in range(100)],
        "still": [part(random, 128) for _ in range(60)],
        "flat": list(random.normal(120, 2, (60, 64, 64)).astype(np.uint8)),
    }
    for name, pictures in scenes.items():
        send(enrol(host, name), pictures)
    assert collect(host).flagged == {}
    assert [host.inbox.count(name) for name in scenes] == [pytest.approx(20, abs=2), 1, 1]
