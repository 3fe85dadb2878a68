"""Folders as people have them, from a round through to a prediction."""

import json
import shutil

import pytest

from tests.support import CLASSES, new_project, run, run_json, write_domain


def predicted(model, *inputs):
    lines = run("predict", model, *inputs, "--json").stdout.splitlines()
    return [json.loads(line) for line in lines]


def test_classes_keep_their_names_whatever_their_order_or_script(day, tmp_path):
    names = dict(zip(CLASSES, ("class2", "class10", "Ärger 猫"), strict=True))
    (data := tmp_path / "mes données").mkdir()
    for source, name in names.items():
        (data / name).symlink_to(day / source)
    project = new_project(tmp_path / "проект")
    project.learn(data, "день", epochs=12)
    for found in predicted(project.export(tmp_path / "modèle.onnx").path, *day.glob("*/0.png")):
        assert found["label"] == names[found["path"].split("/")[-2]]
    assert min(project.evaluate(data).per_class[name] for name in names.values()) > 0.8


def test_classes_of_two_images_make_a_model_that_exports(tmp_path):
    data, project = write_domain(tmp_path / "few", 1, per_class=2), new_project(tmp_path / "p")
    version = project.learn(data, "day", epochs=40)
    assert (version.round.images, version.guard_accuracy) == (6, {"day": None})
    found = predicted(project.export(tmp_path / "few.edgecdl").path, data)
    assert [line["label"] for line in found] == sorted(2 * CLASSES)


def test_a_class_of_two_images_joins_a_model(project, day, tmp_path):
    data = write_domain(shutil.copytree(day, tmp_path / "more"), 5, per_class=2, classes=["blank"])
    assert project.learn(data, "day", epochs=12).round.new_classes == ["blank"]
    assert project.evaluate(data).per_class["blank"] == 1


@pytest.mark.parametrize("command", ["learn --domain dusk", "adapt --domain dusk", "eval"])
def test_damaged_images_are_named_and_counted_and_the_rest_go_on(project, dusk, tmp_path, command):
    data = shutil.copytree(dusk, tmp_path / "card")
    (data / "rows/cut.png").write_bytes((data / "rows/0.png").read_bytes()[:900])
    (data / "rows/empty.JPG").touch()
    (data / "rows/unplugged").symlink_to("nowhere")
    arguments = (*command.split(), data, "--project", project.folder)
    result = run(*arguments)
    assert (result.exit_code, "UNREADABLE images skipped: 3" in result.stdout) == (0, True)
    assert all(name in result.stderr for name in ("cut.png", "empty.JPG", "unplugged"))
    found = run_json(*arguments)
    assert found["unreadable"] == 3
