import os
import shutil
from importlib import import_module
from importlib.util import find_spec
from unittest import mock

import onnx
import pytest
from hypothesis import settings

from edgecdl import Project
from edgecdl.fleet import publish
from edgecdl.store.states import to_bytes
from edgecdl_runtime import Device
from edgecdl_runtime.backends.engines import Engines
from edgecdl_runtime.system.files import sha256, write_atomically
from tests.support import new_project, write_domain

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _traced_once(tmp_path_factory):
    """Tracing takes seconds, and many tests export the same model. Workers share the graphs."""
    base, build = tmp_path_factory.getbasetemp(), import_module("edgecdl_export.build")
    folder, trace = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base, build.to_onnx

    def remembering(model, size):
        tensors = dict([*model.named_buffers(), *model.named_parameters()])
        temperatures = [getattr(part, "temperature", None) for part in model.modules()]
        key = sha256(f"{model} {size} {temperatures}".encode() + to_bytes(tensors))
        if not (path := folder / f"{key}.onnx").exists():
            write_atomically(path, trace(model, size).SerializeToString())
        return onnx.load(path)

    with mock.patch.object(build, "to_onnx", remembering):
        yield


@pytest.fixture(scope="session")
def day(tmp_path_factory):
    return write_domain(tmp_path_factory.mktemp("day"), seed=1)


@pytest.fixture(scope="session")
def dusk(tmp_path_factory):
    return write_domain(tmp_path_factory.mktemp("dusk"), seed=2, light=0.55)


@pytest.fixture(scope="session")
def learnt(tmp_path_factory, day):
    """A project with one version, and beside it its exports and an enrolment. Do not change it."""
    root = tmp_path_factory.mktemp("learnt")
    project = new_project(root / "project")
    project.learn(day, "day", device="cpu", epochs=14)
    project.export(root / "model.edgecdl")
    project.export(root / "model.onnx")
    project.enroll("camera", root / "camera.json")
    return root


@pytest.fixture
def project(learnt, tmp_path):
    """A copy of the learnt project, as it was before its exports."""
    skipped = shutil.ignore_patterns("releases")
    return Project(shutil.copytree(learnt / "project", tmp_path / "project", ignore=skipped))


@pytest.fixture(scope="session")
def published(learnt, tmp_path_factory):
    root = tmp_path_factory.mktemp("published")
    skipped = shutil.ignore_patterns("releases")
    publish(Project(shutil.copytree(learnt / "project", root / "project", ignore=skipped)))
    return root / "project"


@pytest.fixture
def host(published, tmp_path):
    """A copy of the learnt project, with version 1 published."""
    return Project(shutil.copytree(published, tmp_path / "project"))


@pytest.fixture
def device(learnt, tmp_path):
    """A device of the learnt project, with its bundle installed."""
    with Device.init(tmp_path / "device", learnt / "camera.json") as device:
        device.install(learnt / "model.edgecdl")
        yield device


@pytest.fixture
def engines(tmp_path, monkeypatch):
    """The product's own engine builder, on TensorRT-RTX, which needs no GPU."""
    if not find_spec("tensorrt_rtx"):
        pytest.skip("TensorRT-RTX has no build for this machine")
    monkeypatch.setenv("POLYGRAPHY_USE_TENSORRT_RTX", "1")
    return Engines(tmp_path / "engines", "no GPU")
