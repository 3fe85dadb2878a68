"""From schema 1, whose versions held the images, to a library."""

import json
import multiprocessing
import os
import shutil
import signal
import sqlite3
import sys
from itertools import count

import numpy as np
import pytest
import tomlkit
from safetensors.numpy import load_file, save

from edgecdl import Project
from edgecdl.config import Config
from edgecdl.data.arrivals import group_in
from edgecdl.fleet.facts import lifecycle_of
from edgecdl.store.migrations.settings import drop_retired_settings, migrate_settings
from edgecdl.store.objects import Objects
from edgecdl_runtime.errors import FormatError
from edgecdl_runtime.formats.bundle import BundleManifest
from edgecdl_runtime.formats.card import Card
from edgecdl_runtime.formats.enrolment import Enrolment
from edgecdl_runtime.formats.notices import Index, Receipt
from edgecdl_runtime.formats.pack import PackManifest
from tests.stored.describe import describe
from tests.support import SIZE, key_of, load, roles, snapshot, write_weights
from tests.test_stored import STORED


@pytest.fixture
def root(tmp_path):
    shutil.unpack_archive(STORED / "schema-1.tar.xz", tmp_path / "old", filter="data")
    return tmp_path / "old"


def old_domains(store):
    """Yield what each whole version had of each domain, read without edgecdl."""
    for number in (1, 3, 4):
        contents = json.loads((store / f"versions/{number}.json").read_text())["contents"]
        for name, key in contents["domains"].items():
            yield number, name, contents["classes"], load_file(store / "objects" / key)


def test_every_image_moves_to_the_library_with_its_label_and_its_role(root):
    before = list(old_domains(root / "project/store"))
    project = Project(root / "project")
    for number, domain, classes, old in before:
        catalogue, pictures = project.catalogue(number), project.pictures()
        for role, kind in (("replay", "replay"), ("guard", "guard"), ("held back", "held_back")):
            items = [catalogue.items[key_of(pixels)] for pixels in old[kind]]
            np.testing.assert_array_equal(pictures.pixels([item.key for item in items]), old[kind])
            assert all(item.domain == domain for item in items)
            assert number != 4 or all(item.role == role for item in items)
            if role != "held back":
                readings = list(map(catalogue.read, items))
                names = [classes[label] for label in old[f"{kind}_labels"]]
                assert [reading.name for reading in readings] == names
                given = old["trusted"] if role == "replay" else [True] * len(items)
                assert [reading.by_person for reading in readings] == list(given)
        assert all(catalogue.items[key].trained for key in old["trained"].tolist())
        groups = {item.group for item in catalogue if item.role == "guard"}
        assert groups >= {group_in(domain, name) for name in old["guard_groups"].tolist()}
        best = dict(zip(map(key_of, old["guard"]), old["best"].tolist(), strict=False))
        assert load(project, number).domains[domain] == best


def test_no_image_stays_outside_the_library(root):
    images = [old["replay"][0].tobytes() for *_, old in old_domains(root / "project/store")]
    project = Project(root / "project")
    assert not (project.store / "labelling").exists()
    for path in snapshot(project.folder):
        assert not any(image in path.read_bytes() for image in images)


def test_samples_that_a_cycle_had_used_move_to_the_library_with_their_device(root):
    with sqlite3.connect(root / "project/store/inbox.sqlite") as inbox:
        used = inbox.execute("UPDATE samples SET used = 1").rowcount
    project = Project(root / "project")
    assert (project.library.count("camera"), list(project.inbox.each())) == (used, [])


def test_labels_that_were_reverted_wait_and_those_that_were_corrected_stay_gone(root, caplog):
    store = root / "project/store"
    first = json.loads((store / "versions/1.json").read_text())
    old = load_file(store / "objects" / first["contents"]["domains"]["day"])
    old["replay"][0] = 255 - old["replay"][0]  # an image that no later version has
    old["guard_labels"] = (old["guard_labels"] + 1) % 3
    first["contents"]["domains"]["day"] = Objects(store / "objects").put(save(old))
    (store / "versions/1.json").write_text(json.dumps(first))
    (store / "current.json").write_text('{"schema": 1, "current": 3, "highest": 4}')
    project = Project(root / "project")
    item = project.catalogue().items[key_of(old["replay"][0])]
    assert (item.labels, item.has_pixels) == ((), True)
    assert set(roles(project, "brume épaisse")) == {"waiting"}
    assert "labels of brume épaisse are in version 4, but not" in caplog.text


def _open_and_die(folder, survives):
    """Kill the process just before it changes a file or opens a database, after `survives`."""
    steps = iter(range(survives))

    def hook(event, _):
        if event in ("os.rename", "os.remove", "sqlite3.connect") and next(steps, None) is None:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)
    Project(folder)


def test_a_migration_killed_at_any_point_is_finished_by_the_next_opening(root, tmp_path):
    def outcome(folder):
        project = Project(folder)
        files = {path.relative_to(folder): key for path, key in snapshot(folder).items()}
        files = {path: key for path, key in files.items() if path.suffix != ".sqlite"}
        return files, project.catalogue().items, project.catalogue().exports

    expected = outcome(shutil.copytree(root / "project", tmp_path / "whole"))
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.support"])
    for survives in count():
        copy = shutil.copytree(root / "project", tmp_path / str(survives))
        process = context.Process(target=_open_and_die, args=(copy, survives))
        process.start()
        process.join()
        assert outcome(copy) == expected
        shutil.rmtree(copy)
        if process.exitcode != -signal.SIGKILL:
            break
    assert (process.exitcode, survives > 15) == (0, True)


def test_a_damaged_old_version_does_not_keep_the_project_shut(root, caplog):
    contents = json.loads((root / "project/store/versions/3.json").read_text())["contents"]
    (root / "project/store/objects" / contents["domains"]["dusk"]).write_bytes(b"damaged")
    (root / "project/store/labelling/1.json").write_bytes(b"{")
    assert describe(root)["project"]["current"] == 4
    assert "dusk in version 3 are damaged" in caplog.text
    assert "label export 1 are damaged" in caplog.text


def test_old_defaults_become_comments_and_the_users_own_lines_stay(root):
    path = root / "project/edgecdl.toml"
    text = path.read_text().replace("replay_per_class = 2 ", "replay_per_class = 25 ")
    path.write_text(text.replace("[gate]", "# ask Sam first\n[gate]"))
    config = Project(root / "project").config
    assert config.memory.replay_per_class == Config().memory.replay_per_class > 25
    assert config.model_dump(exclude_unset=True)["memory"] == {"versions": 1}
    assert config.learn.epochs == 6
    assert "# ask Sam first" in path.read_text()
    assert "# guard_share = 0.15" in path.read_text()


@pytest.mark.parametrize(
    "text", ["learn.epochs = 15\nlearn.rate = 0.5", "[learn]\r\n  epochs=15\r\nrate=0.5"]
)
def test_so_do_settings_in_any_form_of_toml(tmp_path, text):
    (path := tmp_path / "edgecdl.toml").write_text(text, encoding="utf-8-sig")
    migrate_settings(path)
    assert tomlkit.parse(path.read_text()).unwrap() == {"learn": {"rate": 0.5}}


def test_a_clone_with_schema_1s_settings_and_no_store_gets_the_new_defaults(root, tmp_path):
    shutil.rmtree(root / "project/store")
    weights = write_weights(tmp_path / "weights.safetensors", "test_resnet")
    config = Project.init(root / "project", "test_resnet", SIZE, weights).config
    assert config.memory.model_fields_set == {"replay_per_class", "versions"}


@pytest.mark.parametrize(
    "text",
    [
        "[gate]\nmin_breadth = 0.2\nmin_images = 5\n[ldaucid_plus]\n# witness = 0.4 # old\n",
        "gate = { min_breadth = 0.2, min_images = 5 }\r\n",
        "gate.min_images = 5\ngate.min_breadth = 0.2\n",
    ],
)
def test_the_keys_of_retired_rules_are_removed_and_named(tmp_path, text, caplog):
    (path := tmp_path / "edgecdl.toml").write_text(text, encoding="utf-8-sig")
    drop_retired_settings(path)
    assert Config.read(path).gate.model_dump(exclude_unset=True) == {"min_images": 5}
    assert "witness" not in path.read_text()
    assert "gate.min_breadth = 0.2 is removed" in caplog.text


def test_init_writes_only_what_was_chosen(tmp_path):
    weights = write_weights(tmp_path / "weights.safetensors", "test_resnet")
    project = Project.init(tmp_path / "new", "test_resnet", SIZE, weights, "s3://fleet")
    text = (project.folder / "edgecdl.toml").read_text()
    chosen = {key: value for key, value in tomlkit.parse(text).unwrap().items() if value}
    assert chosen == {"exchange": "s3://fleet"}
    (project.folder / "edgecdl.toml").write_text(text.replace("\n# ", "\n"))
    assert Project(project.folder).config.model_dump() == project.config.model_dump()


def test_what_devices_read_and_send_is_still_at_schema_1_and_a_newer_project_is_refused(project):
    for kind in (BundleManifest, Card, Enrolment, Index, Receipt, PackManifest):
        assert kind.model_fields["schema_number"].default == 1
    origin = project.store / "origin.json"
    origin.write_text(origin.read_text().replace('"schema": 5', '"schema": 6'))
    with pytest.raises(FormatError, match="6 is newer than 5; upgrade"):
        Project(project.folder)


def test_a_version_that_was_withdrawn_before_the_upgrade_is_not_pending_after_it(root):
    path = root / "project/store/versions/2.json"
    for number in (2, 3):  # a cycle made them from version 1, and a person then made version 4
        record = json.loads(path.with_stem(str(number)).read_text())
        record["round"]["batch"] = "abc"
        path.with_stem(str(number)).write_text(json.dumps(record))
    offers = json.loads((root / "project/store/offers.json").read_text())
    (root / "project/store/offers.json").write_text(
        json.dumps(offers | {"offers": offers["offers"][:1]})
    )
    lifecycle = lifecycle_of(Project(root / "project"))
    assert (lifecycle.live.version, lifecycle.pending) == (1, None)
