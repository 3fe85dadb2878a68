"""What users stored with a release opens, whole, and goes on working."""

import json
import re
import shutil
from pathlib import Path

import pytest

from edgecdl import Project
from edgecdl.fleet import collect, publish
from edgecdl.labelling import import_labels
from edgecdl.store.versions import Foundation
from edgecdl_runtime import Device
from tests.stored.describe import describe
from tests.support import configure, load, run_json, sets_of

STORED = Path(__file__).with_name("stored")
MOVED = r"/project/(versions/\d+/domains/|settings/(ldaucid_plus/|gate/min_breadth))"
SCHEMA = Foundation.model_fields["schema_number"].default


@pytest.fixture(params=range(1, SCHEMA + 1), ids="schema-{}".format)
def schema(request):
    return request.param


@pytest.fixture
def root(schema, tmp_path):
    shutil.unpack_archive(STORED / f"schema-{schema}.tar.xz", tmp_path, filter="data")
    return tmp_path


def leaves(value, path=""):
    if not isinstance(value, dict | list):
        return {path: value}
    if isinstance(value, list):
        value = {"length": len(value), **dict(enumerate(value))}
    return {k: v for key, part in value.items() for k, v in leaves(part, f"{path}/{key}").items()}


def test_all_that_was_stored_is_still_there(schema, root):
    """A later release may add to it, and another processor may round otherwise.

    The images that schema 1 kept inside its versions are followed in `test_migrations`. So are
    the settings of the default method, which were never chosen here.
    """
    expected = leaves(json.loads((STORED / f"schema-{schema}.json").read_text()))
    expected = {path: value for path, value in expected.items() if not re.match(MOVED, path)}
    found = leaves(describe(root))
    assert {path: found.get(path, "lost") for path in expected} == pytest.approx(expected, abs=2e-3)


def test_the_project_trains_on_its_pack_its_open_labels_and_its_expert(root):
    project = configure(
        Project(root / "project"), gate={"enabled": False}, teacher={"model": "none"}
    )
    before = load(project, project.existing()).experts["brume épaisse"].images
    assert project.adapt(root / "camera.pack", "dusk").round.images == 4
    import_labels(project, root / "to-label", epochs=1)
    assert len(sets_of(project).answers("dusk")) == 3
    version = project.learn(root / "images", "brume épaisse", method="duct")
    assert load(project, version.number).experts["brume épaisse"].images == before + 6
    run_json("report", "-o", root / "report.html", "--project", project.folder)
    assert "brume épaisse" in (root / "report.html").read_text(encoding="utf-8")


def test_the_device_keeps_its_rollback_sends_each_sample_once_and_takes_a_new_release(root):
    project = Project(root / "project")
    with Device(root / "device", "cpu") as device:
        assert device.sync(project.folder / "exchange").installed is None
        parent = project.revert(project.versions.record(project.existing()).parent).number
        publish(project)
        assert device.sync(project.folder / "exchange").installed == 3
        collect(project)
        assert (
            len(project.inbox.samples("camera", 99))
            == project.inbox.statistics("camera").count
            == 9
        )
        device.sync(project.folder / "exchange")
        assert (device.status().version, device.status().buffer_samples) == (parent, 0)
        assert device.rollback().release == 1
