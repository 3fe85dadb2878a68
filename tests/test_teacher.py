"""The teacher: where it comes from, what is kept of it, and what it keeps out of a round."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants, hf_hub_download

from edgecdl import Project, RefusedError, methods
from edgecdl.config import DEFAULT_TEACHER
from edgecdl.methods.pseudo_labels import PseudoLabels
from edgecdl.model.teacher import Teacher, load_teacher
from edgecdl.rounds import teaching
from edgecdl_runtime.errors import InputError
from edgecdl_runtime.frames.images import prepare
from tests.support import CLASSES, SIZE, configure, labels_of, roles, run, write_weights

DATA = Path(os.environ.get("EDGECDL_DATA", "no data"))


def kept_embeddings(project):
    return project.library.database.rows("SELECT count(*) FROM embeddings WHERE key >= 0")[0][0]


def test_each_image_is_embedded_once_and_forgetting_deletes_that(project, dusk, monkeypatch):
    first, kept = project.adapt(dusk, "dusk"), kept_embeddings(project)
    assert kept == 90 + roles(project, "day")["replay"]
    project.revert(1)
    monkeypatch.setattr(Teacher, "embed", None)
    assert project.adapt(dusk, "dusk").round.effect == first.round.effect
    project.forget_domain("dusk")
    assert kept_embeddings(project) == kept - 90


@pytest.mark.parametrize("teacher", [DEFAULT_TEACHER, "moved.safetensors"])
def test_a_host_that_cannot_get_its_teacher_goes_on_and_records_that(
    project, dusk, tmp_path, monkeypatch, teacher
):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "empty"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    configure(project, teacher={"model": teacher})
    result = run("adapt", dusk, "--domain", "dusk", "--project", project.folder)
    assert "going on with no teacher" in result.stderr
    assert (result.exit_code, project.log()[-1].round.teacher) == (0, "none")


@pytest.mark.parametrize(
    ("teacher", "cause"),
    [
        ("siglop", "there is no teacher 'siglop'"),
        ("absent.safetensors", "cannot be read"),
        ("text.safetensors", "does not hold SigLIP"),
    ],
)
def test_a_bad_teacher_makes_no_project(tmp_path, monkeypatch, teacher, cause):
    monkeypatch.chdir(tmp_path)
    Path("text.safetensors").write_text("not weights")
    weights = write_weights(tmp_path / "weights.safetensors", "test_resnet")
    with pytest.raises(InputError, match=cause):
        Project.init("project", "test_resnet", SIZE, weights, teacher=teacher)
    assert not Path("project").exists()


@pytest.mark.skipif(not DATA.is_dir(), reason="EDGECDL_DATA names no folder")
def test_siglip_from_a_file_reads_names_and_keeps_office_photos_out(tmp_path):
    for name in ("open_clip_model.safetensors", "tokenizer.json"):
        (tmp_path / name).symlink_to(hf_hub_download(DEFAULT_TEACHER, name))
    file, photos = tmp_path / "open_clip_model.safetensors", DATA / "pacs/photo/train"
    teacher, names = load_teacher(file.name, tmp_path, SIZE), ["Dog", "horse"]
    for name in names:
        (tmp_path / "day" / name).mkdir(parents=True)
        for photo in sorted((photos / name.lower()).iterdir())[:8]:
            shutil.copy(photo, tmp_path / "day" / name)
    firsts = [min((tmp_path / "day" / name).iterdir()) for name in names]
    with torch.no_grad():
        seen = teacher.embed(torch.stack([torch.tensor(prepare(f, teacher.size)) for f in firsts]))
    assert (seen @ teacher.read_names(names).T).argmax(1).tolist() == [0, 1]

    weights = write_weights(tmp_path / "weights.safetensors", "test_resnet")
    project = Project.init(tmp_path / "project", "test_resnet", SIZE, weights)
    project = configure(project, teacher={"model": str(file)}, gate={"min_images": 10})
    project.learn(tmp_path / "day", "day", epochs=1)
    junk = sorted((DATA / "office_caltech/amazon/train").rglob("*.jpg"))[::40]
    with pytest.raises(RefusedError, match="look like none of the classes") as caught:
        project.adapt(junk, "knocked")
    assert caught.value.refusal.round.teacher == file.name


def test_a_persons_label_stands_when_its_image_comes_in_a_stream(project, day, monkeypatch):
    jobs, wrong = [], PseudoLabels.unaided
    monkeypatch.setattr(teaching, "pseudo_labels", lambda seen, *_: wrong(-seen.logits))
    monkeypatch.setitem(methods.ADAPT, "ldaucid+", jobs.append)
    project.adapt(day, "again")
    given, (job,) = labels_of(project), jobs
    assert [CLASSES[label] for label in job.labels] == [
        given[key] for key in job.images.keys.tolist()
    ]
