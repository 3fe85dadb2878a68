import json
import shutil
from urllib.parse import unquote
from xml.etree import ElementTree

import pytest
import torch
from torch.nn.functional import normalize

from edgecdl import RefusedError
from edgecdl.fleet import collect, publish
from edgecdl.labelling import import_labels
from edgecdl.labelling.choice import most_useful
from edgecdl.labelling.handoff import Task, read_answers, write_tasks
from edgecdl_runtime.frames.images import encode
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
)


@pytest.fixture
def handed(project, dusk, tmp_path):
    """A folder to label, and each of its files' true class."""
    folder, where = tmp_path / "to label", ("--project", project.folder)
    found = run_json("label", "export", dusk, "--domain", "dusk", "-n", 12, "-o", folder, *where)
    assert (found["useful"], found["random"]) == (12, 6)
    truth = {key_of(path): path.parent.name for path in dusk.rglob("*.png")}
    return folder, {path: truth[key_of(path)] for path in folder.rglob("*.png")}


def as_folders(folder, truth):
    for path, label in truth.items():
        path.rename(folder / label / path.name)
    return folder


def as_label_studio(folder, truth):
    tasks = json.loads((folder / "tasks.json").read_text())
    for task in tasks:
        label = truth[folder.parent / unquote(task["data"]["image"].split("?d=")[1])]
        answer = {"result": [{"type": "choices", "value": {"choices": [label]}}]}
        skipped = {"was_cancelled": True, "result": [{"value": {"choices": ["nonsense"]}}]}
        task["annotations"] = [skipped, answer]
    (folder / "export.json").write_text(json.dumps(tasks), encoding="utf-8-sig")
    return folder / "export.json"


@pytest.mark.parametrize("hand_back", [as_folders, as_label_studio])
def test_the_random_share_verifies_the_domain_and_the_rest_train(project, handed, hand_back):
    expected = {key_of(path): label for path, label in handed[1].items()}
    result = run_json(
        "label", "import", hand_back(*handed), "--epochs", 8, "--project", project.folder
    )
    spread = roles(project, "dusk")
    assert (result["images"], sum(spread.values())) == (spread["replay"], 90)
    assert spread["replay"] + spread["held back"] == 90 - 6
    assert result["guard"]["dusk"]["count"] == 6
    sets = sets_of(project)
    guard = sets.guards()["dusk"]
    assert (len(guard), sets.trained_on(guard.images).any()) == (6, False)
    assert labels_of(project).items() >= expected.items()


def test_a_round_meanwhile_does_not_use_up_the_random_share(project, handed, dusk):
    project.adapt(dusk, "dusk", device="cpu")
    run("label", "import", as_folders(*handed), "--epochs", 1, "--project", project.folder)
    assert roles(project, "dusk")["guard"] == 6


def test_predictions_are_never_taken_for_labels_and_bad_answers_change_nothing(project, handed):
    (folder, truth), before = handed, snapshot(project.folder)

    def refusal(answers):
        result = run("label", "import", answers, "--project", project.folder)
        assert (result.exit_code, snapshot(project.folder)) == (1, before)
        return result.stderr

    assert "predictions do not count" in refusal(folder / "tasks.json")
    assert "not Label Studio's export" in refusal(folder / "README.txt")
    assert "not directly in a class's folder" in refusal(folder.parent)
    (folder / "new").mkdir()
    copy = shutil.copy(next(iter(truth)), folder / "new")
    assert "keep one" in refusal(folder)
    shutil.move(copy, folder / "new/mine.png")
    assert "is not named as" in refusal(folder)
    again = run("label", "export", "--domain", "dusk", "-o", folder, "--project", project.folder)
    assert "may hold labels" in again.stderr


def test_images_come_from_the_devices_by_default(project, tmp_path):
    publish(project)
    feed(device := enrol(project, "gate"), frames(3, 40, light=0.4))
    device.sync()
    collect(project)
    found = run_json(
        "label", "export", "-n", 10, "-o", tmp_path / "out", "--project", project.folder
    )
    assert (found["domain"], len(list(tmp_path.glob("out/*/*.png")))) == ("field", 15)


def test_any_class_name_survives_the_round_trip(tmp_path):
    names = ["a/b", "..", "50%2F", '<"é">', "__MACOSX", ".hidden", "why?", "$RECYCLE.BIN"]
    tasks = [Task(encode(frames(0, 1)[0]), name, 0.5) for name in names]
    write_tasks(tmp_path, "out", "0" * 8, tasks, names, 1)
    assert [answer.label for answer in read_answers(tmp_path)] == names
    choices = ElementTree.parse(tmp_path / "label-studio.xml").iter("Choice")
    assert [choice.get("value") for choice in choices] == names


def test_the_useful_images_cover_each_doubtful_cluster_once():
    torch.manual_seed(0)
    cluster = torch.arange(200) % 5
    embeddings = normalize(torch.eye(5)[cluster] + 0.02 * torch.randn(200, 5))
    confidence = (cluster < 2).float()
    assert sorted(cluster[most_useful(embeddings, confidence, 3, 0)].tolist()) == [2, 3, 4]


def test_corrected_answers_are_kept_though_the_gate_refuses_them(project, handed, monkeypatch):
    monkeypatch.setattr("edgecdl.rounds.gate.judge_guard", lambda *_: ["No."])
    folder, truth = handed
    wrong = as_folders(folder, dict.fromkeys(truth, "rows"))
    assert run("label", "import", wrong, "--epochs", 1, "--project", project.folder).exit_code == 3
    right = {folder / "rows" / path.name: label for path, label in truth.items()}
    expected = {key_of(path): label for path, label in right.items()}
    run("label", "import", as_folders(folder, right), "--epochs", 1, "--project", project.folder)
    assert labels_of(project).items() >= expected.items()
    assert roles(project, "dusk")["guard"] == 6


def test_labels_of_the_changed_images_give_a_rounds_gain(project, dusk, tmp_path):
    project = configure(project, adapt={"rate": 1e-2}, gate={"enabled": False})  # to change many
    where, folder = ("--project", project.folder), tmp_path / "check"
    asking = ("label", "export", "--domain", "dusk", "-n", 0, "--changed", 90, "-o", folder, *where)
    assert "needs a round on dusk" in run(*asking, dusk).stderr
    adapted = run("adapt", dusk, "--domain", "dusk", *where)
    assert "Whether that helped is unverified" in adapted.stdout
    before, after = (project.evaluate(dusk, version=number).accuracy for number in (1, 2))
    changed = run_json(*asking)["changed"]
    assert 0 < changed < 90
    result = run("label", "import", answer(folder, dusk), "--epochs", 1, *where)
    assert (
        f"Version 2 against version 1, on dusk: {100 * (after - before):+.1f} points"
        in result.stdout
    )


def test_a_refused_round_on_folders_does_not_change_an_answer(
    project, handed, tmp_path, monkeypatch
):
    folder, truth = handed
    import_labels(configure(project, gate={"enabled": False}), as_folders(folder, truth), epochs=1)
    answered, label = labels_of(project), next(iter(truth.values()))
    wrong = tmp_path / "wrong" / next(name for name in ("rows", "checks") if name != label)
    shutil.copytree(folder / label, wrong)
    monkeypatch.setattr("edgecdl.rounds.gate.judge_guard", lambda *_: ["No."])
    with pytest.raises(RefusedError):
        configure(project, gate={"enabled": True}).learn(wrong.parent, "dusk", epochs=1)
    assert labels_of(project) == answered
