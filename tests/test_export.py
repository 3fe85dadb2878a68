import copy
import json
import os
import subprocess
import sys
import zipfile
from collections import Counter
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from edgecdl.data.sets import Images
from edgecdl.model.evaluation import evaluate_export
from edgecdl.store.exports import gather_evidence
from edgecdl_export import Check, Source, build
from edgecdl_export.operators import check_for_tensorrt
from edgecdl_export.parity import Outputs, compare, fault
from edgecdl_runtime import Classifier
from edgecdl_runtime.backends.onnxruntime import may_overflow
from edgecdl_runtime.errors import BackendError, InputError, NumericalError
from tests.support import (
    CLASSES,
    SIZE,
    configure,
    frames,
    labelled,
    load,
    new_project,
    other_runtime,
    run_json,
    sets_of,
)

BACKBONES = ["test_resnet", "test_vit"]
FORMS = ["fp32 cpu", "fp16 cpu", "fp16 tensorrt", "int8 cpu", "int8 tensorrt"]


@pytest.fixture(scope="module")
def projects(tmp_path_factory, day):
    root = tmp_path_factory.mktemp("projects")
    made = {name: new_project(root / name, name) for name in BACKBONES}
    for project in made.values():
        project.learn(day, "day", device="cpu")
    return made


@pytest.fixture(scope="module", params=[f"{name} {form}" for name in BACKBONES for form in FORMS])
def exported(request, projects):
    backbone, precision, target = request.param.split()
    trained = projects[backbone]
    path = trained.folder / f"{precision}-{target}.onnx"
    trained.export(path, precision=precision, target=target)
    model = load(trained, 1).model
    return SimpleNamespace(path=path, precision=precision, target=target, model=model)


def test_the_file_is_self_contained_and_names_no_local_path(exported):
    data = exported.path.read_bytes()
    model = onnx.load_from_string(data)
    assert model.ir_version == 8
    assert [(entry.domain, entry.version) for entry in model.opset_import] == [("", 18)]
    assert not any(tensor.external_data for tensor in model.graph.initializer)
    assert not [word for word in (b"site-packages", b'.py"', b"/tmp/") if word in data]
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    assert json.loads(metadata["names"]) == list(CLASSES)
    assert (json.loads(metadata["imgsz"]), metadata["precision"]) == (
        [SIZE] * 2,
        exported.precision,
    )


def test_the_precision_is_written_into_the_graph(exported):
    weights = Counter()
    for tensor in onnx.load(exported.path).graph.initializer:
        weights[onnx.TensorProto.DataType.Name(tensor.data_type)] += np.prod(tensor.dims)
    expected = {"fp32": "FLOAT", "fp16": "FLOAT16", "int8": "INT8"}[exported.precision]
    assert weights[expected] > 0.8 * weights.total()


def test_plain_onnx_runtime_runs_any_batch_size(exported):
    session = onnxruntime.InferenceSession(exported.path)
    tolerance = {"fp32": 1e-4, "fp16": 5e-3, "int8": 5e-2}[exported.precision]
    for batch in (1, 2, 7):
        images = labelled(5).images[:batch].pixels()
        logits, embedding = session.run(["logits", "embedding"], {"image": images.numpy()})
        with torch.no_grad():
            expected = exported.model(images)
        np.testing.assert_allclose(logits, expected[0], atol=30 * tolerance)
        np.testing.assert_allclose(embedding, expected[1], atol=tolerance)


def test_the_oldest_onnx_runtime_and_numpy_pass_the_probes(exported):
    program = "import sys, edgecdl_runtime as r, onnxruntime as o\n"
    program += "print(r.Classifier(sys.argv[1]).backend.name, o.__version__)"
    environment = os.environ | other_runtime("oldest")
    command = [sys.executable, "-c", program, exported.path]
    result = subprocess.run(command, env=environment, capture_output=True, check=False)
    if (exported.precision, exported.target) == ("fp16", "tensorrt"):  # it loads, but must not run
        assert b"before 1.20 corrupts its memory" in result.stderr
    else:
        assert result.stdout.startswith(b"cpu 1.17.")


def test_only_weights_of_seven_bits_are_trusted_not_to_overflow(exported, monkeypatch):
    graph, weights = exported.path.read_bytes(), onnx.load(exported.path).graph.initializer
    signed = [
        onnx.numpy_helper.to_array(w) for w in weights if w.data_type == onnx.TensorProto.INT8
    ]
    largest = max((np.abs(part.astype(int)).max() for part in signed), default=127)
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    monkeypatch.setattr("pathlib.Path.read_bytes", lambda _: b"flags: avx2")
    assert may_overflow(graph) == (2 * 255 * largest >= 2**15)
    assert may_overflow(graph) != ((exported.precision, exported.target) == ("int8", "cpu"))


def test_a_regions_answer_does_not_depend_on_the_others(exported):
    classifier, frame = Classifier(exported.path), np.hstack(frames(0, 3))
    boxes = [(n * len(frame), 0, (n + 1) * len(frame), len(frame)) for n in range(3)]
    together, (alone,) = (classifier.predict_regions(frame, some) for some in (boxes, boxes[:1]))
    np.testing.assert_allclose(together[0].embedding, alone.embedding, atol=1e-4)


def test_statistics_belong_to_the_exported_precision(exported):
    card = Classifier(exported.path).card
    assert (card.gmm.model == exported.model.digest()) == (exported.precision == "fp32")


def test_the_unknown_threshold_and_the_gmm_follow_an_export_that_moves_embeddings(
    project, monkeypatch
):
    def skewed(model):
        model = copy.deepcopy(model)
        division = next(node for node in model.graph.node if node.op_type == "Div")
        std = next(part for part in model.graph.initializer if part.name == division.input[1])
        std.raw_data = (1.2 * onnx.numpy_helper.to_array(std)).tobytes()
        return model

    monkeypatch.setattr("edgecdl_export.half.store_in_half", skewed)
    monkeypatch.setattr(sys.modules["edgecdl_export.build"], "fault", lambda *_: None)
    project.export(project.folder / "m.onnx", precision="fp16", target="cpu")
    state, classifier = load(project, 1), Classifier(project.folder / "m.onnx")
    _, embeddings = classifier.backend.run(labelled(7, per_class=60).images.pixels().numpy())
    gmm, centre = classifier.card.gmm, embeddings.mean(0)
    assert np.linalg.norm(gmm.means.mean(0) - centre) < np.linalg.norm(
        state.gmm.means.mean(0) - centre
    )
    assert classifier.card.unknown_above != state.unknown_above
    assert (gmm.novelty(embeddings) > classifier.card.unknown_above).mean() < 0.1


@pytest.mark.parametrize("name", ["model.onnx", "model.edgecdl"])
def test_an_export_scores_as_its_version_does(learnt, project, dusk, name):
    assert evaluate_export(learnt / name, dusk) == project.evaluate(dusk)


def test_calibration_covers_every_domain_and_shares_no_image_with_the_check(project, dusk):
    project = configure(project, gate={"enabled": False})
    project.adapt(dusk, "dusk")
    sets, memory = sets_of(project), project.config.memory
    replay = sets.replay(memory)
    evidence = gather_evidence(sets, ["day", "dusk"], memory, "int8", replay.data.images)
    calibration = Images.of(torch.from_numpy(evidence.calibration))
    own = [replay.data.images[replay.of(name)] for name in ("day", "dusk")]
    shares = [calibration.among(part).sum() for part in own]
    assert shares == [48, 48]
    assert list(evidence.domains) == ["day", "dusk"]
    for check in (*evidence.domains.values(), *evidence.others.values()):
        assert not Images.of(torch.from_numpy(check.images)).among(calibration).any()
    result = run_json("export", "-o", project.folder / "m.onnx", "--project", project.folder)
    accuracies = {name: part["accuracy"] for name, part in result["parity"]["domains"].items()}
    assert accuracies == pytest.approx(project.log()[-1].guard_accuracy)


def test_a_graph_that_disagrees_with_the_torch_model_is_refused(project, monkeypatch):
    state = load(project, 1)
    other = copy.deepcopy(state.model)
    other.mean += 10
    monkeypatch.setattr(sys.modules["edgecdl_export.build"], "streamline", lambda *_: other)
    source = Source(state.model, 1, list(CLASSES), SIZE, *state.known(), state.unknown_above)
    with pytest.raises(NumericalError, match="disagrees"):
        build(
            source,
            gather_evidence(sets_of(project), ["day"], project.config.memory, "fp32", None),
            "fp32",
            "cpu",
        )


def judged(flips, margin=9.0, label=0):
    """Judge 200-image domains in which so many predictions change from class 0 to class 1."""
    checks, expected, found = {}, {}, {}
    for name, count in flips.items():
        logits = np.tile([margin, 0], (200, 1))
        checks[name] = Check(np.empty(200), np.full(200, label))
        expected[name] = Outputs(logits, np.ones((200, 1)))
        found[name] = Outputs(np.vstack([logits[:count, ::-1], logits[count:]]), np.ones((200, 1)))
    return fault(compare(checks, expected, found), "int8")


def test_an_export_may_lose_one_point_and_no_more():
    assert judged({"day": 2}) is None
    assert judged({"day": 3}) == "it loses 1.5 points of accuracy"
    assert judged({"day": 0, "dusk": 3}) == "it loses 1.5 points of accuracy on dusk"
    assert judged({"day": 50}, label=1) is None


def test_without_labels_a_tie_may_tip_but_a_sure_prediction_may_not():
    assert judged({"dusk": 20}, margin=0.01, label=-1) is None
    assert judged({"dusk": 20}, label=-1) == "it loses 10.0 points of accuracy"


def test_a_bundle_holds_the_graph_and_synthetic_probes_only(learnt, project):
    with zipfile.ZipFile(learnt / "model.edgecdl") as bundle:
        assert set(bundle.namelist()) == {"manifest.json", "model.onnx", "SHA256SUMS", "SIGNATURE"}
        manifest = json.loads(bundle.read("manifest.json"))
    assert (manifest["release"], manifest["card"]["image_size"]) == (1, SIZE)


def test_every_bundle_is_a_new_release(project, tmp_path):
    assert [project.export(tmp_path / "again.edgecdl").release for _ in range(2)] == [1, 2]


def test_tensorrt_builds_an_engine_from_its_graphs_and_from_no_cpu_int8(exported, engines):
    graph, card = exported.path.read_bytes(), Classifier(exported.path).card
    if (exported.precision, exported.target) == ("int8", "cpu"):
        with pytest.raises(InputError, match="TensorRT 10"):
            check_for_tensorrt(onnx.load(exported.path))
        with pytest.raises(BackendError, match="--target tensorrt"):
            Classifier(exported.path, "tensorrt")
    else:
        check_for_tensorrt(onnx.load(exported.path))
        assert engines.build(graph, card, len)[1] > len(graph) / 2
