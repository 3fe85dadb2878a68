import shutil

import pytest

from edgecdl import Project
from edgecdl_runtime import Device
from tests.support import new_project, write_domain


@pytest.fixture(scope="session")
def day(tmp_path_factory):
    return write_domain(tmp_path_factory.mktemp("day"), seed=1)


@pytest.fixture(scope="session")
def dusk(tmp_path_factory):
    return write_domain(tmp_path_factory.mktemp("dusk"), seed=2, light=0.4)


@pytest.fixture(scope="session")
def learnt(tmp_path_factory, day):
    """A project with one version, and beside it its exports and an enrolment. Do not change it."""
    root = tmp_path_factory.mktemp("learnt")
    project = new_project(root / "project")
    project.learn(day, "day", device="cpu")
    project.export(root / "model.edgecdl")
    project.export(root / "model.onnx")
    project.enroll("camera", root / "camera.json")
    return root


@pytest.fixture
def project(learnt, tmp_path):
    """A copy of the learnt project."""
    return Project(shutil.copytree(learnt / "project", tmp_path / "project"))


@pytest.fixture
def device(learnt, tmp_path):
    """A device of the learnt project, with its bundle installed."""
    with Device.init(tmp_path / "device", learnt / "camera.json") as device:
        device.install(learnt / "model.edgecdl")
        yield device
