"""Small pictures that a tiny network learns in seconds, and ways to run the command."""

import hashlib
import json
import sys
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from click.testing import CliRunner
from PIL import Image
from safetensors.torch import save_file

from edgecdl import Project
from edgecdl.cli import main
from edgecdl.data.sets import Images, Labelled

SIZE = 32
CLASSES = ("checks", "columns", "rows")
QUICK = {
    "learn": {"epochs": 6, "batch_size": 16, "rate": 5e-4, "head_rate": 5e-3},
    "adapt": {"epochs": 2, "batch_size": 16},
    "ldaucid": {"confidence": 0.5},
}


def picture(name, random, light=1.0):
    """Draw a pattern with a random period, phase, colour and grain."""
    period, phases = random.uniform(7, 11), random.uniform(0, 2 * np.pi, 2)
    y, x = np.sin(2 * np.pi * np.mgrid[:SIZE, :SIZE] / period + phases[:, None, None])
    plane = {"rows": y, "columns": x, "checks": np.sign(x * y), "blank": 0 * x}[name]
    colour = random.uniform(0.5, 1, 3)
    pixels = (128 + 100 * plane[..., None]) * colour * light + random.normal(0, 12, (SIZE, SIZE, 3))
    return pixels.clip(0, 255).astype(np.uint8)


def write_domain(root, seed, per_class=30, classes=CLASSES, light=1.0):
    random = np.random.default_rng(seed)
    for name in classes:
        (root / name).mkdir(parents=True)
        for number in range(per_class):
            Image.fromarray(picture(name, random, light)).save(root / name / f"{number}.png")
    return root


def labelled(seed, per_class=20, classes=CLASSES, light=1.0):
    random = np.random.default_rng(seed)
    pixels = np.stack([picture(name, random, light) for name in classes * per_class])
    return Labelled(
        Images.of(torch.from_numpy(pixels)), torch.arange(len(classes)).repeat(per_class)
    )


def write_weights(path, backbone):
    torch.manual_seed(0)
    save_file(timm.create_model(backbone, num_classes=0).state_dict(), path)
    return path


def new_project(folder, backbone="test_resnet"):
    weights = write_weights(folder.with_name(f"{folder.name}.safetensors"), backbone)
    return configure(Project.init(folder, backbone, SIZE, weights), **QUICK)


def configure(project, **sections):
    (project.folder / "edgecdl.toml").write_text(project.config.override(**sections).to_toml())
    return Project(project.folder)


def run(*arguments):
    return CliRunner().invoke(main, [str(part) for part in arguments], catch_exceptions=False)


def run_json(*arguments):
    result = run(*arguments, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def snapshot(folder):
    """Return the hash of every file under `folder`."""
    files = [path for path in folder.rglob("*") if path.is_file() and path.name != ".lock"]
    return {path: hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


def other_runtime(name):
    """Return the environment in which Python loads another ONNX Runtime, that make installed."""
    folder = Path(sys.prefix, "runtimes", name)
    if not folder.is_dir():
        pytest.skip(f"{folder} is missing; `make test` installs it where there is a wheel")
    return {"PYTHONPATH": str(folder)}
