"""The whole loop through the command line, with a pretrained backbone and real digits."""

from edgecdl.demo.digits import MNIST, NIGHT, UCI, write_digits
from edgecdl_runtime import Classifier
from tests.support import labelled, run, run_json


def test_learn_export_run_pack_adapt_export_install(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("EDGECDL_STATE", "state")
    write_digits(tmp_path)
    run_json("init", ".", "--backbone", "resnet18.a1_in1k", "--image-size", 48)
    for domain in (MNIST, UCI):  # on MNIST alone, night predictions are too narrow for the gate
        run_json("learn", f"{domain}/train", "--domain", domain, "--epochs", 6)
    run_json("export", "-o", "first.edgecdl")

    run_json("enroll", "camera", "-o", "camera.json")
    run_json("device", "init", "camera.json")
    run_json("device", "install", "first.edgecdl")
    assert len(run("device", "run", f"{NIGHT}/train", "--json").stdout.splitlines()) == 600
    status = run_json("device", "status")
    assert (status["version"], status["frames"], status["drifted"]) == (2, 600, True)
    assert run_json("device", "pack", "-o", "night.pack")["samples"] == status["buffer_samples"]

    run_json("adapt", "night.pack", "--domain", NIGHT, "--epochs", 6)
    run_json("export", "-o", "second.edgecdl")
    run_json("device", "install", "second.edgecdl")
    assert run_json("device", "status")["version"] == 3

    def accuracy(bundle, domain):
        return run_json("eval", f"{domain}/test", "--model", bundle)["accuracy"]

    assert accuracy("second.edgecdl", NIGHT) > accuracy("first.edgecdl", NIGHT) + 0.05
    assert accuracy("second.edgecdl", MNIST) > accuracy("first.edgecdl", MNIST) - 0.02

    classifier = Classifier("first.edgecdl")
    patterns = labelled(0).images.pixels().numpy()
    assert sum(classifier.predict(pattern).unknown for pattern in patterns) > 0.8 * len(patterns)
