import io
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from edgecdl import RefusedError, methods
from edgecdl.config import Memory
from edgecdl.fleet import publish, run_cycle
from edgecdl.labelling import export_labels, import_labels
from tests.support import (
    CLASSES,
    answer,
    configure,
    enrol,
    feed,
    frames,
    key_of,
    labels_of,
    new_project,
    roles,
    run,
    sets_of,
    write_domain,
)


def stored(project, picture):
    return Image.open(io.BytesIO(project.library.files([key_of(picture)])[0]))


def test_every_answer_is_kept_outlasts_a_revert_and_is_not_asked_for_again(project, tmp_path):
    card = write_domain(tmp_path / "card", seed=7, per_class=100, light=0.5)
    export_labels(project, tmp_path / "first", [card], domain="site", count=150, random=30)
    import_labels(project, answer(tmp_path / "first", card), epochs=1)
    given = {key_of(path): path.parent.name for path in tmp_path.glob("first/*/*.png")}
    project.revert(1)
    assert len(given) == 180
    assert labels_of(project).items() >= given.items()
    assert roles(project, "site") == {"replay": 258, "guard": 30, "held back": 12}
    export_labels(project, tmp_path / "second", [card], domain="site")
    assert not set(map(key_of, tmp_path.glob("second/*/*.png"))) & set(given)
    assert sets_of(project).replay(Memory()).of("site").sum() == 150


@pytest.mark.parametrize(
    ("shape", "kept"),
    [((640, 480), (299, 224)), ((100, 60), (100, 60)), ((300, 9000), (224, 896))],
)
def test_an_image_is_kept_once_upright_with_no_exif_and_never_enlarged(
    project, tmp_path, shape, kept
):
    upright, exif = Image.fromarray(frames(0, 1)[0]).resize(shape), Image.Exif()
    exif[0x0112], exif[0x010F] = 6, "a camera's maker"
    path = tmp_path / "photo.jpg"
    upright.rotate(90, expand=True).save(path, exif=exif, comment=b"at home", quality=95)
    for domain in ("site", "other"):
        with pytest.raises(RefusedError):
            project.adapt([path, shutil.copy(path, tmp_path / "copy.jpg")], domain)
    assert roles(project).total() == 90 + 1
    image = stored(project, path)
    assert (image.size, dict(image.getexif())) == (kept, {})
    assert np.abs(np.array(image, int) - upright.resize(kept)).mean() < 5
    for secret in (b"a camera's maker", b"at home"):
        assert secret not in (project.store / "library.sqlite").read_bytes()
    export_labels(project, tmp_path / "ask", domain="other")
    assert [Image.open(file).size for file in tmp_path.glob("ask/*/*.png")] == [kept]


def test_a_larger_copy_replaces_a_smaller_and_not_the_reverse(project, tmp_path):
    flat = np.full((96, 96, 3), 77, np.uint8)
    for side, expected in ((32, 32), (96, 96), (64, 96)):
        Image.fromarray(flat[:side, :side]).save(tmp_path / "flat.png")
        export_labels(project, tmp_path / str(side), [tmp_path / "flat.png"], domain="site")
        assert stored(project, flat).size == (expected, expected)


def test_a_cycles_samples_move_to_the_library_with_their_device_and_size(project):
    publish(project)
    large = [np.array(Image.fromarray(f).resize((480, 320))) for f in frames(3, 90, light=0.4)]
    feed(device := enrol(project, "gate", "yard"), large)
    device.sync()
    assert run_cycle(project, device="cpu").decisions[-1].outcome == "accepted"
    catalogue = project.catalogue()
    items = [item for item in catalogue if item.domain == "yard"]
    assert {(item.device, item.camera) for item in items} == {("gate", "main")}
    assert (len(items), list(project.inbox.each())) == (90, [])
    assert {label[1:] for item in items for label in item.labels} == {(2, False)}
    sizes = {Image.open(io.BytesIO(f)).size for f in project.library.files([i.key for i in items])}
    assert sizes == {(336, 224)}


def test_a_models_labels_go_and_come_back_with_its_version(project, dusk):
    def replayed():
        return int(sets_of(project).replay(Memory()).of("dusk").sum())

    project = configure(project, gate={"enabled": False})
    trained = project.adapt(dusk, "dusk").round.images
    project.adapt(dusk, "dusk", seed=1)
    for version, expected in ((1, 0), (2, trained), (3, trained)):
        project.revert(version)
        assert replayed() == expected


def test_a_refused_rounds_labels_wait_for_the_next_round_on_their_domain(project, dusk, tmp_path):
    def confuse(job):
        job.model.head.rows.data = job.model.head.rows.data.roll(1, 1)

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(methods.LEARN, "confuse", confuse)
        where = ("--project", project.folder)
        result = run("learn", dusk, "--domain", "dusk", "--method", "confuse", *where)
    assert (result.exit_code, "new labels are kept" in result.stdout) == (3, True)
    assert (roles(project, "dusk"), len(labels_of(project))) == ({"waiting": 90}, 180)
    assert not sets_of(project).replay(Memory()).of("dusk").any()
    more = write_domain(tmp_path / "more", seed=5, per_class=2, light=0.4)
    project.learn(more, "dusk")
    unused = sets_of(project).labelled(i for i in project.catalogue() if i.role == "waiting")
    assert (roles(project, "dusk").total(), sets_of(project).reserved(unused).all()) == (96, True)


def test_a_refused_round_changes_nothing_that_is_in_use(project, day, tmp_path, monkeypatch):
    def in_use():
        return {item.key: item for item in project.catalogue() if item.in_use and item.has_pixels}

    monkeypatch.setattr("edgecdl.rounds.gate.judge_guard", lambda *_: ["No."])
    project, before = configure(project, memory={"replay_per_class": 26}), in_use()
    for name, wrong in zip(CLASSES, ("columns", "checks", "rows"), strict=True):
        shutil.copytree(day / name, tmp_path / "swapped" / wrong)
    more = write_domain(tmp_path / "more", seed=5)
    for folder, domain in ((tmp_path / "swapped", "day"), (day, "dya"), (more, "day")):
        with pytest.raises(RefusedError):
            project.learn(folder, domain, epochs=1)
        assert in_use() == before


def test_each_round_draws_another_share_of_a_large_library(project, tmp_path):
    project.learn(write_domain(tmp_path / "more", seed=5, per_class=70), "day", epochs=1)
    sets, few = sets_of(project), Memory(replay_images=90)
    draws = [sets.replay(few, str(seed)).data for seed in range(20)]
    assert {tuple(draw.labels.bincount().tolist()) for draw in draws} == {(30, 30, 30)}
    drawn = {key for draw in draws for key in draw.images.keys.tolist()}
    assert len(drawn) == roles(project)["replay"] > 200


def test_over_the_cap_peoples_labels_go_last_and_never_silently(project, dusk, tmp_path):
    def round_with(cap, *arguments):
        configure(project, memory={"library_images": cap}, gate={"enabled": False})
        return run(*arguments, "--epochs", 1, "--project", project.folder).output

    guard = roles(project)["guard"]
    output = round_with(120, "adapt", dusk, "--domain", "dusk")
    assert (roles(project).total(), roles(project, "day").total()) == (120, 90)
    assert "LABELLED" not in output
    output = round_with(60, "adapt", dusk, "--domain", "dusk")
    assert roles(project) == {"guard": guard, "held back": 9, "replay": 51 - guard}
    assert "not kept: 39" in output
    assert (project.log()[-1].round.dropped_labels, len(labels_of(project))) == (39, 90)


def test_a_project_can_keep_no_image_at_all(day, dusk, tmp_path):
    nothing = {"replay_per_class": 0, "guard_share": 0, "held_back_share": 0}
    project = configure(new_project(tmp_path / "bare"), memory=nothing, gate={"enabled": False})
    project.learn(day, "day")
    project.adapt(dusk, "dusk")
    project.merge_classes(CLASSES[:2], "both")
    assert not roles(project)
    assert b"PNG" not in (project.store / "library.sqlite").read_bytes()


def test_a_limited_replay_set_is_each_classs_most_typical_images(day, tmp_path):
    whole, few = new_project(tmp_path / "whole"), new_project(tmp_path / "few")
    whole.learn(day, "day", epochs=1)
    configure(few, memory={"replay_per_class": 4}).learn(day, "day", epochs=1)
    kept = {item.key for item in few.catalogue() if item.has_pixels and item.role == "replay"}
    assert kept == {item.key for item in whole.catalogue() if item.rank < 4}
    assert len(kept) == 12


def test_a_list_may_name_each_images_camera(project, dusk, tmp_path):
    rows = (f"{path},{path.parent.name},north" for path in dusk.rglob("*.png"))
    (tmp_path / "list.csv").write_text("\n".join(["path,label,Camera", *rows]))
    project.learn(tmp_path / "list.csv", "dusk")
    assert {item.camera for item in project.catalogue() if item.domain == "dusk"} == {"north"}


def test_a_look_at_a_project_loads_no_torch(project):
    program = f"""
import sys
from edgecdl.cli import main
for command in ("log", "fleet", "classes"):
    main([command, "--project", {str(project.folder)!r}], standalone_mode=False)
print("loaded:", sorted({{"torch", "timm", "scipy", "sklearn", "onnx"}} & set(sys.modules)))
"""
    output = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True)
    assert output.stdout.decode().splitlines()[-1] == "loaded: []"
