import numpy as np
import pytest
from PIL import Image

from edgecdl.fleet import collect, publish, run_cycle
from edgecdl.labelling import export_labels, import_labels
from tests.support import (
    answer,
    configure,
    enrol,
    feed,
    frames,
    key_of,
    labels_of,
    roles,
    run,
    run_json,
    sets_of,
    snapshot,
    write_domain,
)


def traces(project, files):
    """Count the pieces of these image files that lie anywhere in the project's folder."""
    everything = b"".join(path.read_bytes() for path in snapshot(project.folder))
    return sum(file[at : at + 24] in everything for file in files for at in (700, len(file) - 60))


def forget(project, *arguments):
    return run_json("forget", *arguments, "--project", project.folder)


def test_a_forgotten_image_leaves_no_bytes_and_the_others_stay(project, day):
    paths = sorted(day.glob("rows/*"))[:20]
    files = project.library.files(list(map(key_of, paths)))
    assert traces(project, files) >= 30
    result = forget(project, "image", *paths)
    assert (result["images"], result["labelled"], traces(project, files)) == (20, 20, 0)
    assert "weights" in result["remains"][0]
    assert set(labels_of(project)) == set(map(key_of, set(day.rglob("*.png")) - set(paths)))
    project.export(project.folder / "model.onnx")
    project.learn(day, "day", epochs=1)  # it may come again, but what was trained on is no guard
    assert not any(item.trained for item in project.catalogue() if item.role == "guard")


def test_a_picture_is_found_in_another_size_or_encoding_but_not_with_a_mark(project, tmp_path):
    (tmp_path / "site").mkdir()
    large = [Image.fromarray(frame).resize((640, 480)) for frame in frames(9, 3)]
    marked = np.array(large[0])
    marked[200:240, 300:340] = 255
    for number, image in enumerate([*large, Image.fromarray(marked)]):
        image.save(tmp_path / f"site/{number}.jpg", quality=92)
    export_labels(project, tmp_path / "ask", [tmp_path / "site"], domain="site", random=0)
    large[0].resize((320, 240)).save(tmp_path / "smaller.webp", quality=90)
    assert forget(project, "image", tmp_path / "smaller.webp")["images"] == 1
    assert key_of(tmp_path / "site/0.jpg") not in project.catalogue().items
    assert forget(project, "image", tmp_path / "ask")["images"] == 3


def test_a_frame_is_forgotten_from_the_inbox_and_a_device_from_everywhere(project, tmp_path):
    publish(project)
    for seed, name in enumerate(("gate", "other")):
        feed(device := enrol(project, name, "yard"), frames(seed, 45, light=0.4))
        device.sync()
    collect(project)
    files = [sample.image for sample in project.inbox.samples("other", 99)]
    run_cycle(configure(project, gate={"enabled": False}), device="cpu", epochs=1)
    feed(device, later := frames(7, 5, light=0.4))
    device.sync()
    collect(project)
    files += [sample.image for sample in project.inbox.samples("other", 99)]
    Image.fromarray(later[0]).save(tmp_path / "frame.png")
    assert forget(project, "image", tmp_path / "frame.png")["samples"] == 1
    assert project.inbox.count("other") == 4
    result = forget(project, "device", "other")
    assert (result["images"], result["samples"], traces(project, files)) == (45, 4, 0)
    assert project.library.count("gate") == 45
    revoked = run("revoke", "gate", "--project", project.folder).stdout
    assert "45 of its images" in revoked
    assert "edgecdl forget device gate" in revoked


def test_a_forgotten_domain_is_gone_from_old_versions_exports_and_later_rounds(
    project, day, dusk, tmp_path
):
    project.adapt(dusk, "dusk", device="cpu")
    export_labels(project, tmp_path / "ask", domain="dusk", count=6)
    files = project.library.files(list(map(key_of, dusk.rglob("*.png"))))
    assert forget(project, "domain", "dusk")["images"] == 90
    assert (traces(project, files), roles(project).total()) == (0, 90)
    result = run("label", "import", tmp_path / "ask", "--project", project.folder)
    assert (result.exit_code, "no longer has" in result.stderr) == (1, True)
    run_json("report", "-o", tmp_path / "page.html", "--images", "--project", project.folder)
    assert list(project.learn(day, "day", epochs=1).guard_accuracy) == ["day"]


def test_the_other_answers_of_an_export_still_count(project, dusk, tmp_path, caplog):
    export_labels(project, tmp_path / "ask", [dusk], domain="dusk", count=9, random=0)
    project.forget_images(next(answer(tmp_path / "ask", dusk).rglob("*.png")))
    import_labels(project, tmp_path / "ask", epochs=1)
    assert len(sets_of(project).answers("dusk")) == 8
    assert "1 answers" in caplog.text


@pytest.mark.parametrize("kind", ["image", "domain", "device"])
def test_what_the_project_does_not_have_is_named_and_nothing_changes(project, tmp_path, kind):
    other, before = write_domain(tmp_path / "other", seed=9), snapshot(project.folder)
    result = run("forget", kind, other, "--project", project.folder)
    assert (result.exit_code, len(result.stderr.splitlines())) == (1, 1)
    assert snapshot(project.folder) == before


def test_a_revoked_devices_packs_go_from_the_exchange_too(project):
    publish(project)
    devices = [enrol(project, name) for name in ("stolen", "kept")]
    project.revoke("stolen")
    for seed in (0, 1):
        collect(project)
        for device in devices:
            feed(device, frames(seed, 5))
            device.sync()
    assert forget(project, "device", "stolen")["packs"] == 3  # the first was sent twice
    assert collect(project).samples == 5


def test_rough_copies_go_and_what_only_looks_alike_is_counted(project, tmp_path):
    (tmp_path / "site").mkdir()
    picture = Image.fromarray(frames(9, 1)[0]).resize((200, 150), Image.Resampling.BICUBIC)
    picture.save(tmp_path / "site/first.png")
    picture.save(tmp_path / "site/copy.jpg", quality=75)
    picture.point(lambda level: level + 10).save(tmp_path / "site/later.png")
    export_labels(project, tmp_path / "ask", [tmp_path / "site"], domain="site", random=0)
    result = forget(project, "image", tmp_path / "site/first.png")
    assert (result["images"], result["similar"]) == (2, 1)


def test_labelled_frames_that_differ_by_a_tiny_mark_are_no_copies(project, tmp_path):
    scene = np.array(Image.fromarray(frames(9, 1)[0]).resize((640, 480)))
    for number, name in enumerate(["rows", "rows", "checks", "checks"]):
        frame = scene.copy()
        frame[100 * number : 100 * number + 4, 300:304] = 0
        (tmp_path / "belt" / name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(frame).save(tmp_path / "belt" / name / f"{number}.png")
    configure(project, gate={"enabled": False}).learn(tmp_path / "belt", "belt", epochs=1)
    result = forget(project, "image", tmp_path / "belt/rows/0.png")
    assert (result["images"], result["similar"]) == (1, 3)
