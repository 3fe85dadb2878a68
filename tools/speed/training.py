"""Training throughput: edgecdl's steps, beside timm's usual loop and one that has no data to load.

All three take the same precision, optimiser and batch size.
"""

import time
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain, islice, repeat
from pathlib import Path
from statistics import median

import click
import timm
import torch
from torch import Tensor

from edgecdl.cli.common import PATH, device_option
from edgecdl.config import Config
from edgecdl.data.decoding import decode
from edgecdl.data.listing import read_listing
from edgecdl.data.pictures import Pictures
from edgecdl.data.sets import Images, Labelled
from edgecdl.methods.training import Trainer, weighted_batches
from edgecdl.model.backbone import fetch
from edgecdl.model.inference import autocast, choose_device
from edgecdl.model.student import Model
from edgecdl.store.library import Library
from tools.benchmark.setting import BACKBONE, IMAGE_SIZE
from tools.common import Tool, markdown_table

_BATCH, _RATE, _WARM_UP = Config().learn.batch_size, 1e-5, 3


def plain_loop(trainer: Trainer, batches: Iterable[tuple[Tensor, Tensor]], steps: int) -> None:
    """The embedding stands for the logits, since a head's cost does not count."""
    network = trainer.model.backbone
    optimiser = torch.optim.AdamW(network.parameters(), _RATE, fused=True)
    for planes, labels in islice(batches, steps):
        with autocast(trainer.model.device, trainer.mixed):
            features = network(planes)
        torch.nn.functional.cross_entropy(features.float(), labels).backward()
        optimiser.step()
        optimiser.zero_grad()


def own_loop(trainer: Trainer, data: Labelled, steps: int) -> None:
    order = weighted_batches(torch.ones(len(data)), _BATCH)
    feed = trainer.feed((data[chosen] for chosen in order), styles=1)

    def loss_at(_: int) -> Tensor:
        batch = next(feed)
        return torch.nn.functional.cross_entropy(batch.embeddings, batch.labels)

    trainer.minimise("timing", loss_at, [(list(trainer.model.backbone.parameters()), _RATE)], steps)


def decoded(data: Path, size: int) -> Labelled:
    entries, pictures = read_listing(data), Pictures(size, None, Library(data))
    names = sorted({entry.label for entry in entries})
    named = ((str(entry.path), entry.path, names.index(entry.label)) for entry in entries)
    keys, labels = zip(*decode(named, pictures, keep=False)[0], strict=True)
    return Labelled(Images.at(pictures, keys), torch.tensor(labels))


def rate(loop: Callable[[int], None], steps: int, device: torch.device) -> float:
    marks = []
    for count in (_WARM_UP, steps):
        loop(count)
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        marks.append(time.perf_counter())
    return steps * _BATCH / (marks[1] - marks[0])


@click.command(cls=Tool)
@click.argument("data", type=PATH)
@click.option("--backbone", default=BACKBONE)
@click.option("--image-size", "size", type=int, default=IMAGE_SIZE)
@click.option("--steps", type=click.IntRange(1), default=200)
@click.option("--turns", type=click.IntRange(1), default=3)
@device_option
def main(data: Path, backbone: str, size: int, steps: int, turns: int, device: str | None) -> None:
    """Train on the class folders under DATA."""
    model = Model(*fetch(backbone, size)).to(where := choose_device(device))
    usual = Trainer(model, Config().training)
    whole = Trainer(model, usual.config.model_copy(update={"patch_dropout": 0}))
    folders, labelled = timm.data.ImageDataset(str(data)), decoded(data, size)
    loader = timm.data.create_loader(
        folders, (3, size, size), _BATCH, is_training=True, num_workers=2, device=where
    )
    loaded = chain.from_iterable(repeat(loader))
    loops = {
        "timm's DataLoader, two workers": partial(plain_loop, usual, loaded),
        "a bare loop, on tensors already there": partial(plain_loop, usual, repeat(next(loaded))),
        "edgecdl, with every patch": partial(own_loop, whole, labelled),
        "edgecdl": partial(own_loop, usual, labelled),
    }
    rates = [[rate(loop, steps, where) for loop in loops.values()] for _ in range(turns)]
    rows = [[name, f"{median(own):.0f}"] for name, *own in zip(loops, *rates, strict=True)]
    precision = "bfloat16" if usual.mixed else "FP32"
    click.echo(markdown_table([f"{precision} on {where}", "images/s"], rows))


if __name__ == "__main__":
    main()
