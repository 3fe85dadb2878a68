"""Two CPU processes under torchrun, against one."""

import json
import shutil
import subprocess
import sys

import pytest
import torch

from edgecdl import Project
from edgecdl.fleet import publish
from tests.support import configure, enrol, feed, frames, load, new_project, run_json
from tools.device.servers import free_port

# SGD's step follows the gradient's size, so a wrong average over the ranks shows.
EXACT = {"precision": "fp32", "optimiser": "sgd"}


def torchrun(*arguments):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={free_port()}", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, timeout=300, check=False)


def on_two_ranks(*arguments):
    """Return what is printed, which must be one result."""
    result = torchrun("-m", "edgecdl", *arguments, "--json")
    assert result.returncode == 0, result.stderr.decode()
    return json.loads(result.stdout)


def assert_same_round(project, *arguments):
    two = Project(shutil.copytree(project.folder, project.folder.with_name("two")))
    start = load(project, project.versions.current()).model.backbone
    run_json(*arguments, "--device", "cpu", "--project", project.folder)
    on_two_ranks(*arguments, "--device", "cpu", "--project", two.folder)
    assert two.versions.numbers() == project.versions.numbers()
    alone, shared = (load(found, found.versions.current()) for found in (project, two))
    before, expected, found = (
        torch.nn.utils.parameters_to_vector(backbone.parameters()).detach()
        for backbone in (start, alone.model.backbone, shared.model.backbone)
    )
    assert (found - expected).norm() < 0.01 * (expected - before).norm()
    assert shared.gmm.counts.tolist() == alone.gmm.counts.tolist()
    assert shared.gmm.means == pytest.approx(alone.gmm.means, abs=1e-3)


def test_learn_with_hidden_patches_and_uneven_batches(day, tmp_path):
    project = new_project(tmp_path / "project", "test_vit")
    project = configure(project, training=EXACT, learn={"batch_size": 11, "rate": 0.01})
    assert_same_round(project, "learn", day, "--domain", "day", "--epochs", 1)


def test_adapt_with_the_sliced_wasserstein_terms(project, dusk):
    project = configure(project, training=EXACT, adapt={"rate": 1e-3}, gate={"enabled": False})
    assert_same_round(project, "adapt", dusk, "--domain", "dusk", "--method", "ldaucid")


def test_a_failure_on_rank_0_ends_all_the_ranks(project, dusk, tmp_path):
    (tmp_path / "failing.py").write_text(
        "import os\nfrom edgecdl.cli import main\nfrom edgecdl.methods.training import Trainer\n"
        "if os.environ['RANK'] == '0':\n    Trainer._embed_share = lambda *_, **__: 1 / 0\nmain()\n"
    )
    result = torchrun(
        tmp_path / "failing.py", "learn", dusk, "--domain", "dusk", "--project", project.folder
    )
    assert (result.returncode, b"ZeroDivisionError" in result.stderr) == (1, True)


def test_cycle(project):
    project = configure(project, training=EXACT, adapt={"rate": 1e-3})
    publish(project)
    feed(device := enrol(project, "gate"), frames(3, 90, light=0.4))
    device.sync()
    assert_same_round(project, "cycle")
