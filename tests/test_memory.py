import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from edgecdl.config import Memory
from edgecdl.data.duplicates import Lookalikes
from edgecdl.data.sets import Images, Labelled
from edgecdl_runtime.errors import InputError
from edgecdl_runtime.frames.thumbnails import alike, thumbnail
from tests.support import (
    CLASSES,
    configure,
    frames,
    labelled,
    labels_of,
    new_project,
    roles,
    run,
    sets_of,
    write_domain,
)


def test_corrected_labels_reach_the_guard_and_replay_sets(project, day, tmp_path):
    for name, wrong in zip(CLASSES, ("columns", "checks", "rows"), strict=True):
        shutil.copytree(day / name, tmp_path / "swapped" / wrong)
    mended = new_project(tmp_path / "mended")
    mended.learn(tmp_path / "swapped", "day")
    mended.learn(day, "day", epochs=20)
    assert labels_of(mended) == labels_of(project)
    unused = sets_of(mended).labelled(i for i in mended.catalogue() if i.role == "waiting")
    assert (roles(mended).total(), sets_of(mended).reserved(unused).all()) == (90, True)


def test_an_image_that_was_adapted_on_never_becomes_a_guard_image(project, dusk):
    project.adapt(dusk, "dusk")
    trained = {item.key for item in project.catalogue() if item.trained}
    project.revert(1)
    project.learn(dusk, "dusk")
    guard = sets_of(project).guards()["dusk"]
    assert len(guard)
    assert not trained & set(guard.images.keys.tolist())


def test_a_model_never_relabels_what_a_person_has_labelled(project, day):
    before = labels_of(project), roles(project, "day")
    configure(project, gate={"enabled": False}).adapt(day, "again")
    assert (labels_of(project), roles(project, "day")) == before


def test_dim_frames_are_not_taken_for_copies_of_each_other():
    dim = (labelled(seed).images.pixels() // 12 for seed in (0, 1))
    first, second = (Images.of(x.repeat_interleave(4, 1).repeat_interleave(4, 2)) for x in dim)
    assert Lookalikes(first).of(second).sum() <= 3


@given(st.integers(0, 99), st.integers(0, 12), st.integers(0, 12))
def test_the_index_finds_the_near_duplicates_that_comparing_every_pair_would(seed, count, others):
    random, scene = np.random.default_rng(seed), frames(seed, 1)[0]
    pixels = np.repeat(scene[None], count + others, 0)
    for frame in pixels:
        frame[2 * random.integers(3) :][:2, :2] = random.integers(100, 140)
    first, second = (Images.of(torch.from_numpy(part)) for part in np.split(pixels, [count]))
    cells = list(map(thumbnail, pixels))
    expected = [any(alike(own, other) for other in cells[count:]) for own in cells[:count]]
    assert Lookalikes(first).of(second).tolist() == expected


def test_images_with_different_labels_are_not_near_duplicates():
    data = labelled(0)
    assert Lookalikes(data).of(data).all()
    assert not Lookalikes(data).of(Labelled(data.images, data.labels + 3)).any()


def test_old_classes_survive_a_round_that_lacks_them_and_brings_a_new_one(project, day, tmp_path):
    later = write_domain(tmp_path / "later", seed=6, per_class=60, classes=["blank", "rows"])
    result = run("learn", later, "--domain", "later", "--epochs", 12, "--project", project.folder)
    assert "New classes: blank" in result.stdout
    unseen = write_domain(tmp_path / "unseen", seed=7, classes=[*CLASSES, "blank"])
    assert min(project.evaluate(unseen).per_class.values()) >= 0.8


def test_old_weights_are_pruned_but_not_the_first_released_or_parent(project, dusk, tmp_path):
    project = configure(project, memory={"versions": 1}, gate={"enabled": False})
    for seed in range(4):
        project.adapt(dusk, "dusk", epochs=1, seed=seed)
        if seed == 0:
            project.export(tmp_path / "released.edgecdl")
    assert not (project.folder / "store/objects" / project.log()[2].contents.backbone).exists()
    assert [version.number for version in project.log()] == [1, 2, 3, 4, 5]
    for number in (1, 2, 4, 5):
        project.revert(number)
    with pytest.raises(InputError, match="pruned"):
        project.revert(3)


def test_a_near_duplicate_of_a_replay_image_never_becomes_a_guard_image(project, day, tmp_path):
    for path in shutil.copytree(day, tmp_path / "again").rglob("*.png"):
        with Image.open(path) as image:
            pixels = np.array(image)
        pixels[0, 0] ^= 1
        Image.fromarray(pixels).save(path)
    project.learn(tmp_path / "again", "again", epochs=1)
    sets = sets_of(project)
    assert not Lookalikes(sets.guard().images).of(sets.replay(Memory()).data.images).any()
