import copy
import json
import zipfile

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from edgecdl.evaluation import evaluate_export
from edgecdl_export.parity import check_parity
from edgecdl_runtime.errors import NumericalError
from tests.support import CLASSES, SIZE, labelled


def test_the_file_is_self_contained_and_names_no_local_path(learnt):
    data = (learnt / "model.onnx").read_bytes()
    model = onnx.load_from_string(data)
    assert model.ir_version == 8
    assert [(entry.domain, entry.version) for entry in model.opset_import] == [("", 18)]
    assert not any(tensor.external_data for tensor in model.graph.initializer)
    assert b"site-packages" not in data
    assert b".py" not in data


@pytest.mark.parametrize("batch", [1, 2, 7])
def test_plain_onnx_runtime_runs_any_batch_size(learnt, project, batch):
    session = onnxruntime.InferenceSession(learnt / "model.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["names"]) == list(CLASSES)
    images = labelled(5).images[:batch].pixels()
    logits, embedding = session.run(["logits", "embedding"], {"image": images.numpy()})
    with torch.no_grad():
        expected = project.versions.load(1).model(images)
    np.testing.assert_allclose(logits, expected[0], atol=1e-3)
    np.testing.assert_allclose(embedding, expected[1], atol=1e-4)


@pytest.mark.parametrize("name", ["model.onnx", "model.edgecdl"])
def test_an_export_scores_as_its_version_does(learnt, project, dusk, name):
    assert evaluate_export(learnt / name, dusk) == project.evaluate(dusk)


def test_a_graph_that_disagrees_with_the_torch_model_is_refused(learnt, project):
    model, graph = project.versions.load(1).model, (learnt / "model.onnx").read_bytes()
    images = labelled(5).images.pixels().numpy()
    assert check_parity(model, graph, images).agreement == 1
    swapped_classes, other_preprocessing = copy.deepcopy(model), copy.deepcopy(model)
    swapped_classes.head.rows.data = model.head.rows.data.flip(1)
    other_preprocessing.mean += 10
    for other in (swapped_classes, other_preprocessing):
        with pytest.raises(NumericalError, match="disagrees"):
            check_parity(other, graph, images)


def test_a_bundle_holds_the_graph_and_synthetic_probes_only(learnt, project):
    with zipfile.ZipFile(learnt / "model.edgecdl") as bundle:
        assert set(bundle.namelist()) == {"manifest.json", "model.onnx", "SHA256SUMS", "SIGNATURE"}
        manifest = json.loads(bundle.read("manifest.json"))
    assert (manifest["release"], manifest["card"]["image_size"]) == (1, SIZE)


def test_every_bundle_is_a_new_release(project, tmp_path):
    assert [project.export(tmp_path / "again.edgecdl").release for _ in range(2)] == [2, 3]
