"""`label export` and `label import`."""

import logging
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from edgecdl.data.decoding import distinct
from edgecdl.data.duplicates import Lookalikes
from edgecdl.data.holdouts import NO_GROUP
from edgecdl.data.listing import new_classes
from edgecdl.data.sets import Images, Labelled
from edgecdl.fleet.pooling import shares
from edgecdl.fleet.streams import distinct_images
from edgecdl.labelling.choice import most_useful
from edgecdl.labelling.handoff import Task, read_answers, write_tasks
from edgecdl.methods.training import steps_per_epoch
from edgecdl.model.inference import choose_device, embed_all, logits_from, logits_of
from edgecdl.project import Project
from edgecdl.rounds import round as rounds
from edgecdl.rounds.history import Version
from edgecdl.rounds.request import Request, domain_name
from edgecdl.rounds.state import State
from edgecdl.store.batches import Batch
from edgecdl.store.inputs import read_unlabelled
from edgecdl_runtime.errors import InputError
from edgecdl_runtime.system.files import PathLike, check_output, is_vacant

_log = logging.getLogger(__name__)
_MOST_CANDIDATES = 10_000
_FEWEST_STEPS = 60  # a few labels would otherwise make too short a round


@dataclass(frozen=True)
class Exported:
    path: Path
    domain: str
    useful: int
    random: int


def export_labels(
    project: Project,
    output: PathLike,
    data: Sequence[PathLike] = (),
    *,
    domain: str | None = None,
    count: int = 50,
    random: int | None = None,
    device: str | None = None,
    seed: int = 0,
) -> Exported:
    """Write `count` useful images, and `random` others that no round has trained on."""
    folder, target = Path(output).resolve(), choose_device(device)
    if not is_vacant(folder):
        raise InputError(f"{output} is not an empty folder, and may hold labels; name a new one")
    check_output(folder.with_name(f".{folder.name}"))
    with project.writing():
        state = project.versions.load(version := project.existing())
        name = domain_name(domain or _only_domain(project, state))
        generator = torch.Generator().manual_seed(seed)
        images = _candidates(project, state, name, data)
        images = images[torch.randperm(len(images), generator=generator)[:_MOST_CANDIDATES]]
        untrained = (~state.trained_on(images)).nonzero()[:, 0]
        wanted = count // 2 if random is None else random
        drawn = images[untrained[: min(wanted, len(images) * wanted // max(count + wanted, 1))]]
        rest = images[~Lookalikes(images).of(drawn)]
        embeddings = embed_all(model := state.model.to(target), rest).cpu()
        useful = rest[most_useful(embeddings, logits_from(model, embeddings), count, seed)]
        chosen = Images.join([drawn, useful])
        if not len(chosen):
            raise InputError(f"there is no image of {name} to label; name some, or run a cycle")
        chosen = chosen[distinct(chosen)]  # so a labeller cannot tell the two kinds apart
        batch = project.batches.add(Batch(name, chosen, chosen.among(drawn)))
    best = logits_of(model, chosen).softmax(1).max(1)
    labels = [model.head.classes[label] for label in best.indices.tolist()]
    tasks = list(map(Task, chosen.pixels().numpy(), labels, best.values.tolist()))
    with tempfile.TemporaryDirectory(prefix=".label-", dir=folder.parent) as scratch:
        (staged := Path(scratch, "tasks")).mkdir()
        write_tasks(staged, folder.name, batch, tasks, model.head.classes, version)
        staged.rename(folder)
    return Exported(Path(output), name, len(useful), len(drawn))


def import_labels(project: Project, answers: PathLike, **options: Any) -> Version:
    """Add the random share to the guard set, as a version of its own, and then learn the rest.

    So the guard images stay even if the gate refuses that round. `options` are those of `learn`.
    """
    with project.writing():
        state = project.versions.load(project.existing())
        known = state.model.head.classes.copy()
        given = read_answers(Path(answers), known)
        batch = project.batches.get(given[0].batch)
        numbers = torch.tensor([answer.number for answer in given])
        if numbers.max() >= len(batch.images):
            raise InputError(f"{answers} has an image that was renamed; give it its old name")
        request = Request.of(project.config, "learn", batch.domain, **options)
        state.model.to(request.device)
        added = new_classes((answer.label for answer in given), known)
        labels = torch.tensor([[*known, *added].index(answer.label) for answer in given])
        data, drawn = Labelled(batch.images[numbers], labels), batch.random[numbers]
        guard = drawn & (data.labels < len(known)) & ~state.trained_on(data.images)
        _log.info("%d images join the guard set, and %d train", guard.sum(), (~guard).sum())
        if guard.any():
            verifying = Request.of(project.config, "verify", batch.domain)
            outcome = rounds.verify(state, verifying, data[guard])
            version = project.conclude(state, verifying, outcome)
            if guard.all():
                return version
        state.model.head.add_classes(added)
        train, request = data[~guard], _for_a_few(request, int((~guard).sum()), options)
        groups = torch.full((len(train),), NO_GROUP)
        outcome = rounds.learn(state, request, train, groups, project.versions.pretrained())
        return project.conclude(state, request, outcome, new_classes=added)


def _for_a_few(request: Request, count: int, options: dict[str, Any]) -> Request:
    """Hold none of the useful images out: they are no fair sample."""
    learn = request.config.learn
    enough = -(-_FEWEST_STEPS // steps_per_epoch(count, learn.batch_size))
    epochs = options.get("epochs") or max(learn.epochs, enough)
    config = request.config.override(learn={"epochs": epochs}, memory={"guard_share": 0})
    return replace(request, config=config)


def _only_domain(project: Project, state: State) -> str:
    heard = project.inbox.contacts()
    names = {member.domain for name, member in project.devices.admitted().items() if name in heard}
    names |= {name for name, domain in state.domains.items() if len(domain.held_back)}
    if len(names) != 1:
        raise InputError(
            f"name the domain with --domain ({', '.join(sorted(names)) or 'a new one'})"
        )
    return names.pop()


def _candidates(project: Project, state: State, name: str, data: Sequence[PathLike]) -> Images:
    """Return the domain's field images that have no label yet."""
    if data:
        paths = list(map(Path, data))
        images = read_unlabelled(paths, project.devices, project.image_size, project.store).images
    else:
        admitted, config = project.devices.admitted(), project.config.cycle
        devices = {
            device: config.max_images for device in admitted if admitted[device].domain == name
        }
        sent = distinct_images(project, shares(devices, config), used_too=True).values()
        known = state.domain(name)
        images = Images.join([*sent, known.held_back, known.replay.images[~known.trusted]])
        images = images[distinct(images)]
    return images[~Lookalikes(images).of(state.labelled().images)] if len(images) else images
