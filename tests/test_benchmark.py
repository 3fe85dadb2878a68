import json
import math

import numpy as np
import pytest
import torch
from click.testing import CliRunner

from edgecdl import Project, methods
from edgecdl_runtime import Classifier
from tests.support import SIZE, key_of, labels_of, write_domain, write_weights
from tools import backbones, hostile, labelling, recurring, unknown
from tools.baselines.roid import image_weights
from tools.baselines.shot import nearest_centroid
from tools.benchmark import field
from tools.benchmark.__main__ import main
from tools.benchmark.results import Run, Stage


def scores(row):
    return {
        "accuracy": row,
        "balanced": row,
        "calibration_error": row,
        "intervals": [None] * len(row),
    }


@pytest.fixture(scope="module")
def arguments(tmp_path_factory):
    root = tmp_path_factory.mktemp("suite")
    for seed, (name, light) in enumerate({"day": 1, "dusk": 0.4}.items()):
        write_domain(root / name / "train", seed, per_class=24, light=light)
        write_domain(root / name / "test", 9 - seed, per_class=8, light=light)
    weights = write_weights(root / "weights.safetensors", "test_resnet")
    small = f"--backbone test_resnet --image-size {SIZE} --set learn.epochs=5 --set adapt.epochs=1"
    small += " --set teacher.model='none'"
    return [root, "day", "dusk", "--weights", weights, *small.split()]


def call(command, *arguments):
    return CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False)


def test_the_figures_match_a_hand_computed_case():
    matrix = [[0.9, 0.8, 0.1], [1.0, 0.7, 0.2], [0.6, 0.5, 0.7]]
    stages = [
        Stage(seen=seen, version=seen, refused=[], seconds=1, **scores(row))
        for seen, row in enumerate(matrix, 1)
    ]
    run = Run(method="any", seed=0, stages=stages)
    assert run.last == pytest.approx(0.6)
    assert run.average == pytest.approx((0.9 + 0.85 + 0.6) / 3)
    assert run.forgetting == pytest.approx((0.4 + 0.2) / 2)
    assert run.first_loss == pytest.approx(0.3)


def test_shot_labels_by_centroid_not_by_prediction():
    embeddings = torch.tensor([[1.0, 0], [1, 0], [1, 0], [0, 1], [0, 1]])
    first = torch.tensor([0.9, 0.9, 0.4, 0.1, 0.1])
    probabilities = torch.stack([first, 1 - first], 1)
    assert nearest_centroid(embeddings, probabilities).tolist() == [0, 0, 0, 1, 1]


def test_every_method_runs_and_is_reported(arguments, tmp_path):
    names = ["none", "joint", *methods.ADAPT, *methods.LEARN, "duct:duct.transport=0"]
    chosen = [f"--method={name}" for name in names]
    call(main, *arguments, *chosen, "--no-gate", "--set=ldaucid.confidence=0", "--out", tmp_path)
    runs = json.loads((tmp_path / "results.json").read_text())["runs"]
    assert [run["method"] for run in runs] == names
    assert [run["method"] for run in runs if run["stages"][-1]["version"] == 1] == [
        "none",
        "joint",
        "ridge",
    ]
    assert "| after | day | dusk |" in (tmp_path / "results.md").read_text()
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("method", ["duct", "ldaucid"])
def test_a_papers_preset_needs_no_other_switch(arguments, tmp_path, method):
    options = ["--preset", f"{method}-paper", "--set=ldaucid.confidence=0", "--out", tmp_path]
    call(main, *arguments, "-m", method, *options)
    found = json.loads((tmp_path / "results.json").read_text())
    config, (run,) = found["setting"]["config"], found["runs"]
    assert (config["gate"]["enabled"], config["memory"]["guard_share"]) == (False, 0)
    assert [stage["version"] for stage in run["stages"]] == [1, 2]


def test_an_interrupted_run_resumes_to_the_same_result(arguments, tmp_path, monkeypatch):
    learn, domains = Project.learn, []

    def interrupted(project, data, domain, **options):
        domains.append(domain)
        version = learn(project, data, domain, **options)
        if len(domains) == 2:
            raise KeyboardInterrupt
        return version

    def accuracy(out):
        call(main, *arguments, "-m", "duct+", "--no-gate", "--out", tmp_path / out)
        (run,) = json.loads((tmp_path / out / "results.json").read_text())["runs"]
        return [stage["accuracy"] for stage in run["stages"]]

    expected = accuracy("whole")
    monkeypatch.setattr(Project, "learn", interrupted)
    assert call(main, *arguments, "-m", "duct+", "--no-gate", "--out", tmp_path / "cut").exit_code
    assert accuracy("cut") == expected
    assert domains == ["day", "dusk", "dusk"]
    other = call(main, *arguments, "-m", "duct+", "--out", tmp_path / "cut")
    assert "another setting" in other.stderr


def test_the_field_benchmark_scores_answers_and_refused_rounds_from_one_source(
    arguments, tmp_path, monkeypatch
):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/street").symlink_to(arguments[0])
    monkeypatch.setattr("edgecdl.rounds.gate.judge_changes", lambda *_: ["No."])
    chosen = "--suite street -m none -m roid -m ldaucid+ -m ldaucid+:gate.enabled=false --answers 9"
    out = tmp_path / "out"
    page = call(
        field.main,
        tmp_path / "data",
        *arguments[3:],
        *chosen.split(),
        "--try-refused",
        "--out",
        out,
    ).stdout
    runs = json.loads((out / "results.json").read_text())["street"]
    assert all(run["stages"][0] == runs[0]["stages"][0] for run in runs)
    none, roid, refused, ungated, answered = (run["stages"][-1] for run in runs)
    assert (roid["refused"], refused["refused"]) == ([], ["No."])
    assert refused["accuracy"] == none["accuracy"]
    assert refused["if_accepted"] == {key: ungated[key] for key in scores([])}
    project = Project(out / "street/runs/ldaucid+, 9 answers-0/project-3")
    files = (arguments[0] / "dusk/train").rglob("*.png")
    truth = {key_of(path): path.parent.name for path in files}
    assert len(labels_of(project).items() & truth.items()) == 9
    assert f"| street/dusk | {100 * none['accuracy'][1]:.1f} |" in page
    assert f"{100 * answered['balanced'][1]:.1f} |" in page.split("## Balanced")[1]
    options = ["--suite", "street", "--out", out]
    table = call(labelling.main, tmp_path / "data", *arguments[3:], *options).stdout
    rows = {line.split("|")[1].strip(): line.split("|")[2:] for line in table.splitlines()[2:]}
    assert rows["default"] != rows["_SPREAD = 0"]


def test_roid_weighs_sure_and_unusual_images_most_and_drops_the_usual_ones():
    predictions = torch.tensor([[0.9, 0.1], [0.8, 0.2], [0.3, 0.7], [0.05, 0.95]])
    weights = image_weights(predictions, torch.tensor([0.9, 0.1]))
    assert weights.tolist() == pytest.approx([0, 0, 1, math.exp(3)])


def test_hostile_streams_and_recurring_rounds_are_tabulated(arguments, tmp_path):
    foreign = write_domain(tmp_path / "foreign", seed=3, classes=["blank"])
    table = call(hostile.main, *arguments, "--foreign", foreign, "--out", tmp_path / "out").stdout
    assert "| dusk, twenty images | 20 | refused |" in table
    assert len(table.splitlines()) == 2 + 10
    table = call(recurring.main, *arguments, "--rounds", 5, "--out", tmp_path / "out").stdout
    assert [line.split()[1] for line in table.splitlines()[2:]] == ["2", "4", "5"]


def test_unknown_tells_noise_from_the_learnt_patterns(learnt, tmp_path, monkeypatch):
    known = write_domain(tmp_path / "known", seed=7, per_class=20)
    foreign = write_domain(tmp_path / "foreign", seed=3, classes=["blank"], light=0.1)
    classifier = Classifier(learnt / "model.onnx")
    middle = float(np.median(unknown.scores(classifier, known)[1]))
    classifier.card = classifier.card.model_copy(update={"unknown_above": middle})
    monkeypatch.setattr(unknown, "Classifier", lambda *_: classifier)
    table = call(unknown.main, learnt / "model.onnx", known, "--foreign", foreign).stdout
    own, other = ([cell.strip() for cell in row.split("|")] for row in table.splitlines()[2:])
    assert (float(own[2]), float(other[2])) == (50, 100)
    assert float(own[3]) > 0.9


def test_backbones_are_scored(arguments, tmp_path):
    table = call(backbones.main, *arguments, "-b", "test_resnet", "--out", tmp_path).stdout
    name, day, dusk, mean, _ = table.splitlines()[2].strip("| ").split(" | ")
    assert name == "test_resnet"
    assert float(mean) == pytest.approx((float(day) + float(dusk)) / 2, abs=0.1)
    assert float(day) > 60
