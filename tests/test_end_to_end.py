"""The whole loop, with a pretrained backbone and real digits."""

from edgecdl import Project
from edgecdl.demo.digits import MNIST, NIGHT
from edgecdl_runtime import Classifier
from tests.support import labelled, run_json


def test_the_demo_learns_publishes_syncs_cycles_and_reports(tmp_path, monkeypatch):
    monkeypatch.setattr("edgecdl.demo.walkthrough._EPOCHS", 3)  # half as many, to save minutes
    *_, before, adapted, deployed = run_json("demo", "--out", tmp_path)["stages"]
    assert deployed["accuracy"] == adapted["accuracy"]
    assert deployed["accuracy"][NIGHT] > before["accuracy"][NIGHT] + 0.05
    assert deployed["accuracy"][MNIST] > before["accuracy"][MNIST] - 0.02
    fleet = run_json("fleet", "--project", tmp_path / "digits")
    last = len(Project(tmp_path / "digits").log())
    found = [(row["version"], row["drifted"], bool(row["problems"])) for row in fleet]
    assert found == [(last, False, False), (last, False, False), (last, False, True)]
    assert "black or blank frames" in (tmp_path / "report.html").read_text()

    classifier = Classifier(tmp_path / "camera-1/bundles/1.edgecdl")
    patterns = labelled(0).images.pixels().numpy()
    assert sum(classifier.predict(pattern).unknown for pattern in patterns) > 0.8 * len(patterns)
