import json
import shutil

import pytest

from tests.support import CLASSES, run, run_json, snapshot, write_weights

BAD_INPUT = [
    ("learn missing --domain x --project project", "missing does not exist"),
    ("learn empty --domain x --project project", "empty holds no images"),
    ("adapt missing --domain x --project project", "missing does not exist"),
    ("adapt empty --domain x --project project", "empty holds no images"),
    ("adapt notes.txt --domain x --project project", "is not a pack"),
    ("learn day/rows --domain x --project project", "is in no class folder"),
    ("learn day --domain x --method dcut --project project", "choose from"),
    ("learn day --domain x --device cuda:9 --project project", "--device cpu"),
    ("learn day --domain x", "run `edgecdl init`"),
    ("adapt day --domain x --project new", "run `edgecdl learn"),
    ("export -o x.onnx --project new", "run `edgecdl learn"),
    ("learn day --domain x --project misspelt", "did you mean learn.epochs?"),
    ("init other --backbone resnet18.a1_inlk", "did you mean resnet18.a1_in1k?"),
    ("init other --backbone test_vit --weights notes.txt", "not a plain weights file"),
    ("init other --backbone test_vit --weights cnn.safetensors", "does not fit test_vit"),
    ("log --project clone", "restore it from a backup"),
    ("init project", "exists already"),
    ("predict notes.txt day", "not a model"),
    ("predict missing.onnx day", "does not exist"),
    ("eval day --model notes.txt", "not a model"),
    ("eval day --version 9 --project project", "no version 9"),
    ("revert 9 --project project", "no version 9"),
    ("export -o x.pt --project project", "end it in one of"),
    ("export -o x.engine --target cpu --project project", "an engine is for TensorRT"),
    ("bench missing.onnx", "does not exist"),
    ("export -o missing/x.onnx --project project", "missing does not exist"),
    ("enroll ../camera -o x.json --project project", "is not allowed"),
    ("enroll camera -o x.json --project project", "already enrolled"),
    ("device init notes.txt --state state", "enrolment file"),
    ("device run day --state state", "run `edgecdl device init`"),
]


@pytest.fixture(scope="module")
def desk(tmp_path_factory, learnt, day):
    desk = tmp_path_factory.mktemp("desk")
    shutil.copytree(day, desk / "day")
    shutil.copytree(learnt / "project", desk / "project")
    config = shutil.copytree(learnt / "project", desk / "misspelt") / "edgecdl.toml"
    config.write_text("[learn]\nepocs = 3\n")
    shutil.copytree(learnt / "project", desk / "clone", ignore=shutil.ignore_patterns("store"))
    (desk / "empty").mkdir()
    (desk / "notes.txt").write_text("not a model")
    weights = write_weights(desk / "cnn.safetensors", "test_resnet")
    run_json("init", desk / "new", "--backbone", "test_resnet", "--weights", weights)
    return desk


@pytest.mark.parametrize(("command", "cause"), BAD_INPUT)
def test_bad_input_gets_one_line_and_changes_nothing(desk, monkeypatch, command, cause):
    monkeypatch.chdir(desk)
    before = snapshot(desk), sorted(desk.iterdir())
    result = run(*command.split())
    assert (result.exit_code, result.stdout) == (1, "")
    (line,) = result.stderr.splitlines()
    assert cause in line
    assert (snapshot(desk), sorted(desk.iterdir())) == before


def test_wrong_usage_exits_with_2():
    assert run("learn", "somewhere").exit_code == 2


def test_eval_reports_what_predict_predicts(learnt, dusk):
    result = run_json("eval", dusk, "--project", learnt / "project")
    confusion = [[0] * 3 for _ in CLASSES]
    for line in run("predict", learnt / "model.onnx", dusk, "--json").stdout.splitlines():
        found = json.loads(line)
        assert set(found) == {"path", "label", "confidence", "unknown"}
        confusion[CLASSES.index(found["path"].split("/")[-2])][CLASSES.index(found["label"])] += 1
    assert (result["count"], result["confusion"]) == (90, confusion)
    assert result["accuracy"] == sum(confusion[at][at] for at in range(3)) / 90
    assert result["per_class"]["rows"] == confusion[2][2] / 30


def test_an_unreadable_image_is_named_and_the_rest_go_on(learnt, day, tmp_path):
    (tmp_path / "a.png").write_bytes((day / "rows/0.png").read_bytes()[:200])
    shutil.copy(day / "rows/0.png", tmp_path / "b.png")
    result = run("predict", learnt / "model.onnx", tmp_path, "--json")
    first, second = map(json.loads, result.stdout.splitlines())
    assert (set(first), second["label"], result.exit_code) == ({"path", "error"}, "rows", 1)


def test_log_marks_the_current_version(project, dusk):
    where = ("--project", project.folder)
    run_json("learn", dusk, "--domain", "dusk", *where)
    run_json("revert", 1, *where)
    (project.folder / "store/versions/1 (copy).json").touch()
    listed = [(entry["version"], entry["current"]) for entry in run_json("log", *where)]
    assert listed == [(1, True), (2, False)]
    assert run("log", *where).stdout.splitlines()[1].split()[:2] == ["*", "1"]
