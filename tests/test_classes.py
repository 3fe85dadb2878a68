import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from edgecdl import Project
from edgecdl.data.sets import Images
from edgecdl.labelling import export_labels, import_labels
from edgecdl.model.head import Head
from edgecdl.model.inference import classify
from edgecdl_runtime import Classifier
from edgecdl_runtime.frames.images import prepare
from tests.support import (
    CLASSES,
    SIZE,
    answer,
    configure,
    key_of,
    labels_of,
    load,
    run,
    run_json,
    snapshot,
    write_domain,
)


@pytest.fixture(scope="module")
def adapted(learnt, dusk, tmp_path_factory):
    folder = shutil.copytree(learnt / "project", tmp_path_factory.mktemp("adapted") / "project")
    configure(Project(folder), gate={"enabled": False}).adapt(dusk, "dusk", device="cpu")
    configure(Project(folder), gate={"enabled": True})
    return folder


@pytest.fixture
def project(adapted, tmp_path):
    """Day has people's labels, and dusk a model's."""
    return Project(shutil.copytree(adapted, tmp_path / "project"))


def counts(project):
    found = run_json("classes", "--project", project.folder)
    return {row["name"]: (row["labelled"], row["model_labelled"]) for row in found}


def predictions(project, folder):
    model = load(project, project.existing()).model
    pixels = np.stack([prepare(path, SIZE) for path in sorted(folder.rglob("*.png"))])
    return [model.head.classes[label] for label in classify(model, Images.of(torch.tensor(pixels)))]


def test_the_export_of_merged_classes_predicts_as_its_version_does(project, dusk):
    project.merge_classes(["rows", "columns"], "lines")
    classifier = Classifier(project.export(project.folder / "model.onnx").path)
    found = [classifier.predict(path).label for path in sorted(dusk.rglob("*.png"))]
    assert found == predictions(project, dusk)


def relabelled(source, target, **moves):
    for path in source.rglob("*.png"):
        (folder := target / moves.get(path.parent.name, path.parent.name)).mkdir(
            parents=True, exist_ok=True
        )
        shutil.copy(path, folder / f"{path.parent.name}-{path.name}")
    return target


@pytest.mark.parametrize(
    ("command", "edit"),
    [
        ("rename rows lines", {"rows": "lines"}),
        ("rename rows Rows", {"rows": "Rows"}),
        ("merge rows --into columns", {"rows": "columns"}),
        ("merge checks rows --into rows", {"checks": "rows"}),
        ("merge rows columns --into lines", {"rows": "lines", "columns": "lines"}),
    ],
)
def test_an_edit_acts_on_the_head_and_every_domain_and_revert_undoes_it(
    project, day, dusk, tmp_path, command, edit
):
    before, answers = counts(project), predictions(project, dusk)
    made = run_json("classes", *command.split(), "--project", project.folder)
    assert (made["version"], made["kind"], made["edit"]) == (3, "edit", edit)
    assert predictions(project, dusk) == [edit.get(name, name) for name in answers]
    expected = {}
    for name, pair in before.items():
        sums = expected.get(edit.get(name, name), (0, 0))
        expected[edit.get(name, name)] = (sums[0] + pair[0], sums[1] + pair[1])
    assert counts(project) == expected
    project.revert(2)
    assert counts(project) == before

    project.revert(3)
    assert project.adapt(dusk, "dusk", device="cpu").contents.classes == made["classes"]
    assert project.evaluate(relabelled(day, tmp_path / "day", **edit)).accuracy > 0.9
    run_json("report", "-o", tmp_path / "page.html", "--project", project.folder)


def test_a_removed_class_is_neither_predicted_nor_trained_on_nor_asked_about(
    project, day, tmp_path
):
    assert run("classes", "--project", project.folder, "remove", "rows").exit_code == 0
    assert set(predictions(project, day)) == set(counts(project)) == {"checks", "columns"}
    more = write_domain(tmp_path / "more", seed=5, classes=CLASSES[:2])
    assert project.learn(more, "day", epochs=1).contents.classes == ["checks", "columns"]
    assert load(project, 4).gmm.counts.shape == (2,)
    result = run(
        "label",
        "export",
        day,
        "--domain",
        "day",
        "-o",
        tmp_path / "ask",
        "--project",
        project.folder,
    )
    assert "no image of day to label" in result.stderr


def test_a_class_that_is_merged_by_moving_its_folder_goes_from_every_domain(
    project, day, dusk, tmp_path
):
    merged = relabelled(day, tmp_path / "merged", rows="columns")
    result = run("learn", merged, "--domain", "day", "--project", project.folder)
    assert "rows is now columns" in result.stdout
    assert set(counts(project)) == set(predictions(project, dusk)) == {"checks", "columns"}
    assert project.evaluate(relabelled(dusk, tmp_path / "dusk", rows="columns")).accuracy > 0.9


@pytest.mark.parametrize(
    "moves", [{"rows": "columns"}, {"rows": "lines"}, {"columns": "lines", "rows": "columns"}]
)
def test_so_it_does_from_a_larger_labelled_domain_and_revert_undoes_it(
    project, day, tmp_path, moves
):
    project = configure(project, gate={"enabled": False})
    project.learn(write_domain(tmp_path / "site", seed=5, per_class=40), "site", epochs=1)
    before = labels_of(project)
    made = project.learn(relabelled(day, tmp_path / "new", **moves), "day", epochs=1)
    assert (made.round.edit, made.round.new_classes) == (moves, [])
    assert labels_of(project) == {key: moves.get(name, name) for key, name in before.items()}
    project.revert(3)
    assert labels_of(project) == before


@pytest.mark.parametrize(
    ("wrong", "edit"),
    [
        ({"columns": "rows"}, {}),
        ({"columns": "rows", "rows": "columns"}, {}),
        ({"rows": "rwos"}, {"rwos": "rows"}),
    ],
)
def test_mending_a_later_domains_folders_changes_no_class_of_the_others(
    project, tmp_path, wrong, edit
):
    project, site = configure(project, gate={"enabled": False}), tmp_path / "site"
    write_domain(site, seed=5, per_class=40, classes=list(wrong))
    before = labels_of(project)
    project.learn(relabelled(site, tmp_path / "wrong", **wrong), "site", epochs=1)
    made = project.learn(site, "site", epochs=1)
    assert (made.round.edit, made.contents.classes) == (edit, list(CLASSES))
    truth = {key_of(path): path.parent.name for path in site.rglob("*.png")}
    assert labels_of(project) == before | truth


def test_a_folder_is_merged_though_some_of_its_files_were_deleted(project, day, tmp_path):
    merged = relabelled(day, tmp_path / "merged", rows="columns")
    (merged / "columns/rows-0.png").unlink()
    assert project.learn(merged, "day").round.edit == {"rows": "columns"}


@pytest.mark.parametrize("mistake", ["stray", "swap", "seen first"])
def test_a_correction_never_relabels_another_domain(project, day, tmp_path, mistake):
    project, names = configure(project, gate={"enabled": False}), [*CLASSES, "blank"]
    site = write_domain(tmp_path / "site", seed=5, classes=names)
    own = write_domain(
        tmp_path / "own", seed=6, per_class=2 if mistake == "stray" else 30, classes=names
    )
    export_labels(project, tmp_path / "ask", [own], domain="own")
    for folder in (site, own) if mistake == "seen first" else (own, site):
        project.learn(folder, folder.name, epochs=1)
    before = labels_of(project)
    if mistake == "swap":
        moved = relabelled(day, tmp_path / "moved", rows="columns", columns="rows", checks="dots")
    else:
        moved = relabelled(own, tmp_path / "moved", blank="rows")
    assert project.learn(moved, "day" if mistake == "swap" else "own", epochs=1).round.edit == {}
    assert all(labels_of(project)[key] == before[key] for key in map(key_of, site.glob("*/0.png")))


def test_folders_with_names_from_before_an_edit_do_not_undo_it(project, day, caplog):
    project.merge_classes(["rows", "columns"], "lines")
    project.rename_class("lines", "stripes")
    made = project.learn(day, "day")
    assert (made.contents.classes, made.round.edit) == (["checks", "stripes"], {})
    assert "rows is read as stripes" in caplog.text


def test_correcting_most_of_a_class_leaves_the_class(project, day, tmp_path):
    (tmp_path / "part/checks").mkdir(parents=True)
    for path in sorted(day.glob("rows/*"))[:25]:
        shutil.copy(path, tmp_path / "part/checks")
    made = configure(project, gate={"enabled": False}).learn(tmp_path / "part", "day", epochs=1)
    assert (made.contents.classes, counts(project)["rows"][0]) == (list(CLASSES), 5)


def test_labels_keep_their_meaning_across_a_rename_in_either_direction(project, dusk, tmp_path):
    export_labels(project, tmp_path / "ask", [dusk], domain="dusk", count=12, random=0)
    project.rename_class("rows", "Rows")
    import_labels(project, answer(tmp_path / "ask", dusk), epochs=1)
    assert set(labels_of(project).values()) == {"checks", "columns", "Rows"}
    project.revert(2)
    assert set(labels_of(project).values()) == set(CLASSES)


def test_duct_goes_on_after_a_merge(project, day, dusk, tmp_path):
    project = configure(project, gate={"enabled": False})
    project.learn(day, "day", method="duct", epochs=1)
    project.merge_classes(["checks"], "rows")
    assert load(project, 4).experts["day"].labels.tolist() == [0, 1]
    made = project.learn(relabelled(dusk, tmp_path / "dusk", checks="rows"), "dusk", method="duct")
    assert made.contents.classes == ["rows", "columns"]


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("rename cats dogs", "no class 'cats'"),
        ("rename rows columns", "use `edgecdl classes merge`"),
        ("rename rows Columns", "differ only in case"),
        ("rename rows \x1b", "control characters"),
        ("merge rows --into rows", "nothing to merge"),
        ("merge rows columns checks --into all", "at least two classes"),
        ("remove cats", "no class 'cats'"),
    ],
)
def test_a_wrong_edit_is_named_and_changes_nothing(project, command, cause):
    before = snapshot(project.folder)
    result = run("classes", *command.split(" "), "--project", project.folder)
    assert (result.exit_code, cause in result.stderr) == (1, True)
    assert snapshot(project.folder) == before


@given(st.lists(st.sampled_from([0, 1, None]), min_size=3, max_size=3), st.integers(0, 99))
def test_a_regrouped_class_has_the_best_logit_of_its_members(more, seed):
    torch.manual_seed(seed)
    head, targets = Head(8, list("abcde")), [0, 1, *more]
    head.set_rows("", torch.arange(5), torch.randn(5, 8))
    head.set_rows("night", torch.randperm(5)[:3], torch.randn(3, 8))
    embeddings = torch.nn.functional.normalize(torch.randn(20, 8))
    before = head(embeddings)
    head.regroup(["a", "b"], targets)
    members = [[target == new for target in targets] for new in (0, 1)]
    expected = torch.stack([before[:, own].amax(1) for own in members], 1)
    torch.testing.assert_close(head(embeddings), expected)
