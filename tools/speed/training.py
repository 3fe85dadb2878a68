"""Training throughput: a first `learn`, all its work included, beside a plain PyTorch loop."""

import tempfile
import time
from pathlib import Path
from statistics import median

import click
import timm
import torch
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

from edgecdl import Project
from edgecdl.cli.common import PATH
from edgecdl.config import Config
from edgecdl.methods.training import Trainer
from edgecdl.store import states
from tools.common import Tool, markdown_table


def plain_rate(data: Path, backbone: str, size: int, epochs: int) -> float:
    """FP32, with ImageFolder and random resized crops."""
    view = transforms.Compose([transforms.RandomResizedCrop(size), transforms.ToTensor()])
    images = datasets.ImageFolder(data, view)
    fixed = timm.models.get_pretrained_cfg(backbone).fixed_input_size
    options = {"num_classes": len(images.classes)} | ({"img_size": size} if fixed else {})
    model = timm.create_model(backbone, pretrained=True, **options)
    optimiser, started = torch.optim.AdamW(model.parameters(), 1e-4), time.perf_counter()
    for _ in range(epochs):
        for batch, labels in DataLoader(images, Config().learn.batch_size, shuffle=True):
            optimiser.zero_grad()
            torch.nn.functional.cross_entropy(model(batch), labels).backward()
            optimiser.step()
    return epochs * len(images) / (time.perf_counter() - started)


def own_rate(data: Path, backbone: str, size: int, epochs: int) -> tuple[float, bool]:
    """Return the images trained on in a second, and whether that was in bfloat16."""
    with tempfile.TemporaryDirectory() as folder:
        project = Project.init(folder, backbone, size)
        made = project.learn(data, "first", epochs=epochs, device="cpu").round
        mixed = Trainer(states.load(project.versions, 1).model, project.config.training).mixed
    return epochs * made.images / made.seconds, mixed


@click.command(cls=Tool)
@click.argument("data", type=PATH)
@click.option("--backbone", default="vit_tiny_patch16_224.augreg_in21k_ft_in1k")
@click.option("--image-size", type=int, default=112)
@click.option("--epochs", type=click.IntRange(1), default=5)
@click.option("--turns", type=click.IntRange(1), default=2)
def main(data: Path, backbone: str, image_size: int, epochs: int, turns: int) -> None:
    """Train on the class folders under DATA, on the CPU."""
    setting = (data, backbone, image_size, epochs)
    plain, own, mixed = zip(
        *((plain_rate(*setting), *own_rate(*setting)) for _ in range(turns)), strict=True
    )
    name = f"edgecdl, {'bfloat16' if mixed[0] else 'FP32'}"
    rows = [["plain loop, FP32", f"{median(plain):.1f}"], [name, f"{median(own):.1f}"]]
    click.echo(markdown_table(["", "images/s"], rows))


if __name__ == "__main__":
    main()
