"""No round of any kind trains on a guard image's group."""

from collections import Counter

import numpy as np
import pytest
from PIL import Image

from edgecdl import methods
from edgecdl.labelling import export_labels, import_labels
from edgecdl_runtime.device.visits import Visits
from edgecdl_runtime.errors import InputError
from edgecdl_runtime.frames.thumbnails import thumbnail
from tests.support import (
    CLASSES,
    answer,
    configure,
    feed,
    frames,
    key_of,
    roles,
    write_domain,
    write_video,
)


@pytest.fixture
def seen(monkeypatch):
    """The keys of all that methods have been given to train on, replay included."""
    keys = set()

    def learn(job):
        keys.update(job.data.images.keys.tolist(), job.replay.images.keys.tolist())

    def adapt(job):
        keys.update(job.images.keys.tolist(), job.replay.images.keys.tolist())

    monkeypatch.setitem(methods.LEARN, "duct+", learn)
    monkeypatch.setitem(methods.ADAPT, "ldaucid+", adapt)
    return keys


def guard_keys(project):
    return {item.key for item in project.catalogue() if item.role == "guard"}


def videos(folder, count, length):
    """Return each video's keys, having written the videos and, apart, their labelled frames."""
    (folder / "videos").mkdir()
    found = []
    for number in range(count):
        pictures = frames(100 + number, length, light=0.5)
        write_video(folder / f"videos/{number}.avi", pictures)
        for place, pixels in enumerate(pictures):
            (parent := folder / "frames" / CLASSES[place % 3]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(parent / f"{number}-{place}.png")
        found.append(set(map(key_of, pictures)))
    return found


def test_a_lists_guard_groups_stay_out_of_later_rounds_of_both_kinds(project, tmp_path, seen):
    project = configure(project, memory={"guard_per_class": 2}, gate={"enabled": False})
    site = write_domain(tmp_path / "site", seed=5, light=0.5)
    groups = {path: int(path.stem) // 5 for path in site.rglob("*.png")}
    rows = (f"{path},{path.parent.name},take {group}" for path, group in groups.items())
    (tmp_path / "list.csv").write_text("\n".join(["path,label,group", *rows]))
    project.learn(tmp_path / "list.csv", "site")
    project.adapt(site, "other")
    project.learn(site, "site")
    renamed = (
        f"{p},{p.parent.name},new {n}"
        for p, n in groups.items()
        if key_of(p) in guard_keys(project)
    )
    (tmp_path / "list.csv").write_text("\n".join(["path,label,group", *renamed]))
    with pytest.raises(InputError, match="every image is held out"):
        project.learn(tmp_path / "list.csv", "site")
    guard = guard_keys(project)
    held = {group for path, group in groups.items() if key_of(path) in guard}
    members = {key_of(path) for path, group in groups.items() if group in held}
    assert len(members - guard) == 9
    assert seen & set(map(key_of, groups)) == set(map(key_of, groups)) - members


def test_a_video_with_a_random_question_is_never_trained_on(project, tmp_path, seen):
    project, clips = configure(project, gate={"enabled": False}), videos(tmp_path, 8, 12)
    export_labels(project, tmp_path / "ask", [tmp_path / "videos"], domain="site", count=12)
    project.adapt(tmp_path / "videos", "site")
    import_labels(project, answer(tmp_path / "ask", tmp_path / "frames"))
    project.adapt(tmp_path / "videos", "site")
    project.learn(tmp_path / "frames", "site")
    assert roles(project, "site")["guard"] >= 6
    guarded = [bool(clip & guard_keys(project)) for clip in clips]
    assert [not clip & seen for clip in clips] == guarded
    assert 0 < sum(guarded) <= 4


def test_a_video_whose_frame_is_a_guard_image_already_is_left_out(project, day, tmp_path, seen):
    guard = next(path for path in day.rglob("*.png") if key_of(path) in guard_keys(project))
    pictures = [*frames(50, 20), np.array(Image.open(guard))]
    videos(tmp_path, 1, 40)
    write_video(tmp_path / "videos/with a guard image.avi", pictures)
    configure(project, gate={"enabled": False}).adapt(tmp_path / "videos", "site")
    assert not seen & set(map(key_of, pictures))


def test_a_single_video_is_all_needed_for_training(project, tmp_path, caplog):
    videos(tmp_path, 1, 60)
    found = export_labels(project, tmp_path / "ask", [tmp_path / "videos"], domain="site", count=12)
    assert (found.useful, found.random, "only 0 random" in caplog.text) == (12, 0, True)


def visitor(scene, shade, steps=5):
    """A small square that crosses a scene."""
    for step in range(steps):
        frame = scene.copy()
        frame[12:18, 5 * step : 5 * step + 6] = shade
        yield frame


def test_a_device_marks_each_visit_and_unrelated_pictures_apart(device, tmp_path):
    empty, *unrelated = frames(0, 7)
    feed(device, [empty, *visitor(empty, 255), empty, empty, *visitor(empty, 0), *unrelated])
    visits = Counter(sample.visit for sample in device.pack(tmp_path / "one.pack").samples)
    assert sorted(visits.values()) == [1] * 6 + [5, 6]


@pytest.mark.parametrize(("seconds", "expected"), [(1, 1), (11, 40), (9, 2)])
def test_a_visit_ends_with_a_pause_and_does_not_last_for_ever(seconds, expected):
    visits, cells = Visits(), thumbnail(frames(0, 1)[0])
    assert len({visits.of(cells, cells, n * seconds, is_new=True) for n in range(40)}) == expected


@pytest.mark.parametrize("shape", [(32, 32, 3), (32, 32)])
def test_a_sample_is_the_frame_as_it_was_though_the_caller_reuses_its_array(
    device, tmp_path, shape
):
    reused, pictures = np.zeros(shape, np.uint8), frames(0, 3)
    for pixels in pictures:
        reused[:] = pixels if len(shape) == 3 else pixels[..., 0]
        device.predict(reused)
    reused[:] = 0
    samples = device.pack(tmp_path / "one.pack").samples
    assert {device.classifier.predict(sample.image).label for sample in samples} == set(CLASSES)
