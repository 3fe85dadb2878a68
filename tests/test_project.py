import multiprocessing
import os
import signal
import sys

import pytest
import torch

from edgecdl import Project
from edgecdl.config import Memory
from edgecdl.data.duplicates import Lookalikes
from edgecdl_runtime.errors import BusyError, FormatError, NumericalError
from edgecdl_runtime.system.files import sole_writer
from tests.support import configure, load, new_project, sets_of, snapshot, write_domain


def test_the_same_seed_gives_the_same_version_and_another_seed_does_not(project, dusk):
    results = []
    for seed in (7, 7, 8):
        project.revert(1)
        results.append(project.learn(dusk, "dusk", epochs=2, seed=seed, device="cpu").contents)
    assert results[0] == results[1]
    assert results[0].backbone != results[2].backbone


def test_rounds_compose_in_any_order_and_earlier_versions_never_change(project, day, dusk):
    project = configure(project, gate={"enabled": False})
    before, stored = project.evaluate(day), snapshot(project.folder / "store")
    project.adapt(dusk, "dusk", method="ldaucid")
    project.learn(dusk, "dusk", method="duct")
    project.adapt(day, "day", method="ldaucid")
    assert [version.parent for version in project.log()] == [None, 1, 2, 3]
    assert project.evaluate(day, version=1) == before
    now = snapshot(project.folder / "store")
    changed = {path.name for path in stored if now[path] != stored[path]}
    assert changed == {"current.json", "library.sqlite"}

    project.revert(1)
    assert project.evaluate(day) == before
    branch = project.adapt(dusk, "dusk", method="ldaucid")
    assert (branch.number, branch.parent) == (5, 1)


def test_duct_adds_its_task_vector_to_the_adapted_backbone(project, dusk):
    project = configure(project, gate={"enabled": False})
    project.adapt(dusk, "dusk", method="ldaucid")
    project.learn(dusk, "evening", method="duct")
    adapted, merged = load(project, 2), load(project, 3)
    for name, vector in merged.experts["evening"].task_vector.items():
        start = adapted.model.backbone.get_parameter(name)
        torch.testing.assert_close(merged.model.backbone.get_parameter(name), start + vector)


def test_learning_a_domain_again_does_not_grow_the_model(project, tmp_path):
    first = load(project, 1)
    project.learn(write_domain(tmp_path / "more", seed=9), "day")
    second = load(project, 2)
    assert second.model.head.rows.shape == first.model.head.rows.shape


def test_guard_images_never_enter_training(project, day):
    guard = sets_of(project).guard()
    reserved = int(sets_of(project).reserved(sets_of(project).images(project.catalogue())).sum())
    assert 4 <= guard.labels.bincount().min() <= guard.labels.bincount().max() <= 15
    assert project.log()[0].round.images == 90 - reserved
    assert project.adapt(day, "again", method="ldaucid").round.images <= 90 - reserved
    assert not Lookalikes(guard.images).of(sets_of(project).replay(Memory()).data.images).any()


def test_a_second_writer_is_told_to_wait(project, dusk):
    with sole_writer(project.folder / "store"), pytest.raises(BusyError, match="wait for it"):
        project.adapt(dusk, "dusk")


@pytest.mark.parametrize("kind", ["learn", "adapt"])
def test_a_loss_that_is_not_finite_stops_the_round_and_changes_nothing(project, dusk, kind):
    project = configure(project, **{kind: {"rate": 1e30}})
    before = snapshot(project.folder)
    with pytest.raises(NumericalError, match="not finite"):
        getattr(project, kind)(dusk, "dusk")
    assert snapshot(project.folder) == before


def test_a_damaged_version_cannot_become_current(project, dusk):
    first = project.log()[0].contents
    project.learn(dusk, "dusk")
    (project.folder / "store/objects" / first.backbone).write_bytes(b"damaged")
    with pytest.raises(FormatError, match="missing or damaged"):
        project.revert(1)
    assert project.versions.current() == 2


def test_a_transformer_gets_through_the_whole_loop(tmp_path, day, dusk):
    project = configure(
        new_project(tmp_path / "vit", "test_vit"), learn={"epochs": 12}, gate={"enabled": False}
    )
    project.learn(day, "day")
    project.adapt(dusk, "dusk")
    assert project.export(tmp_path / "vit.onnx").parity.agreement == 1


def _learn_and_die(folder, data, survives):
    """Run a round, and kill the process just before its next rename after `survives` of them."""
    renames = iter(range(survives))

    def hook(event, _):
        if event == "os.rename" and next(renames, None) is None:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)
    Project(folder).learn(data, "dusk", epochs=2, device="cpu", seed=survives)


def test_a_round_killed_at_any_write_leaves_the_previous_version_current(project, day, dusk):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.support"])
    before = project.evaluate(day)
    for survives in range(20):
        process = context.Process(target=_learn_and_die, args=(project.folder, dusk, survives))
        process.start()
        process.join()
        if process.exitcode == 0:
            break
        assert process.exitcode == -signal.SIGKILL
        assert project.versions.current() == 1
        assert project.evaluate(day) == before
    assert survives >= 6
    assert project.versions.current() > 1
    assert not list(project.folder.rglob("*.partial"))
    for version in project.log():
        load(project, version.number)
