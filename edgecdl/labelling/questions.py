"""`label export`: choose the images to ask about, and write them to a folder."""

import logging
import secrets
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from edgecdl.data.arrivals import Arrivals
from edgecdl.data.holdouts import whole_groups
from edgecdl.data.sets import Images
from edgecdl.fleet.pooling import shares
from edgecdl.fleet.streams import waiting_in, waiting_stream
from edgecdl.labelling.choice import most_useful
from edgecdl.labelling.comparison import Changes, version_before
from edgecdl.labelling.handoff import Task, write_tasks
from edgecdl.methods.pseudo_labels import pseudo_labels
from edgecdl.model.inference import choose_device, embed_all, logits_of
from edgecdl.model.student import Model
from edgecdl.project import Project
from edgecdl.rounds.naming import domain_name
from edgecdl.rounds.sets import Sets
from edgecdl.rounds.teaching import Teaching
from edgecdl.store import states
from edgecdl.store.inputs import read_unlabelled
from edgecdl.store.library import Comparison, Questions
from edgecdl.store.training import check_still_admitted, open_teacher, trim
from edgecdl_runtime.errors import InputError
from edgecdl_runtime.formats.pack import MAIN_CAMERA
from edgecdl_runtime.system.files import PathLike, check_output, is_vacant

_log = logging.getLogger(__name__)
_MOST_CANDIDATES = 10_000


@dataclass(frozen=True)
class Exported:
    path: Path
    domain: str
    useful: int
    random: int
    changed: int


def export_labels(
    project: Project,
    output: PathLike,
    data: Sequence[PathLike] = (),
    *,
    domain: str | None = None,
    count: int = 50,
    random: int | None = None,
    changed: int = 0,
    device: str | None = None,
    seed: int = 0,
) -> Exported:
    """Write `count` useful images, and `random` others that no round has trained on.

    `changed` more are drawn from those whose prediction the domain's last round changed.
    """
    folder, target = Path(output).resolve(), choose_device(device)
    if not is_vacant(folder):
        raise InputError(f"{output} is not an empty folder, and may hold labels; name a new one")
    check_output(folder.with_name(f".{folder.name}"))
    with project.writing():
        version, name = project.existing(), domain_name(domain or _only_domain(project))
        admitted = project.devices.admitted()
        model = states.load(project.versions, version).model.to(target)
        arrivals = _arrivals(project, name, data, model)
        sets = Sets(catalogue := project.catalogue(version), arrivals.pictures, model)
        catalogue.add(arrivals, name)
        catalogue.exports += 1
        own = (item for item in catalogue if item.domain == name)
        images = Images.at(sets.pictures, arrivals.keys) if data else sets.images(own)
        images = _unanswered(sets, images, seed)
        drawn = _draw(sets, images, count, count // 2 if random is None else random)
        catalogue.update(drawn.keys.tolist(), asked="random", export=catalogue.exports)
        free = images[~sets.reserved(images)]
        checks, comparison = _compare(project, name, model, images, drawn, free, changed)
        useful = _useful(project, model, sets, name, free[~free.among(checks)], count, seed)
        trained = Images.join([checks, useful]).keys.tolist()
        catalogue.update(trained, asked="useful", export=catalogue.exports)
        keys = sorted([*drawn.keys.tolist(), *trained])  # so that the kinds are mixed
        if not keys:
            raise InputError(f"there is no image of {name} to label; name some, or run a cycle")
        questions = Questions(secrets.token_hex(4), name, version, keys, comparison)
        tasks = _tasks(model, sets, keys)
        with tempfile.TemporaryDirectory(prefix=".label-", dir=folder.parent) as scratch:
            (staged := Path(scratch, "tasks")).mkdir()
            write_tasks(staged, folder.name, questions.name, tasks, model.head.classes, version)
            trim(catalogue, project.config.memory)
            with project.managing():
                check_still_admitted(project, arrivals, admitted)
                project.library.save(catalogue, sets.pictures, questions)
            staged.rename(folder)
    return Exported(Path(output), name, len(useful), len(drawn), len(checks))


def _only_domain(project: Project) -> str:
    heard, naming = project.inbox.contacts(), project.naming()
    members, cameras = project.devices.admitted(), project.inbox.cameras()
    names = {
        members[name].domain_of(camera)
        for name in heard.keys() & members.keys()
        for camera in cameras.get(name, [MAIN_CAMERA])
    }
    counts = project.library.counts()
    unlabelled = {count.domain for count in counts if not naming.read(count.labels).by_person}
    names |= unlabelled & set(project.versions.record(project.existing()).guard_accuracy)
    names = names or unlabelled  # those of refused rounds, if there is no other
    if len(names) != 1:
        raise InputError(
            f"name the domain with --domain ({', '.join(sorted(names)) or 'a new one'})"
        )
    return names.pop()


def _arrivals(project: Project, domain: str, data: Sequence[PathLike], model: Model) -> Arrivals:
    """Return the images of `data`, or else the samples that wait in the inbox."""
    if data:
        return read_unlabelled(project, list(map(Path, data)))
    config = project.config.cycle
    feeds = dict.fromkeys(waiting_in(project, domain), config.max_images)
    return waiting_stream(project, shares(feeds, config), model)


def _unanswered(sets: Sets, images: Images, seed: int) -> Images:
    """Return, shuffled, those that have no person's label, nor resemble an image that has."""
    images = images[~sets.by_person(images)]
    images = images[images.keys.argsort()]
    order = torch.randperm(len(images), generator=torch.Generator().manual_seed(seed))
    images = images[order[:_MOST_CANDIDATES]]
    labelled = sets.images(item for item in sets.catalogue if sets.catalogue.read(item).by_person)
    return images[~sets.copies(images, labelled)]


def _draw(sets: Sets, images: Images, useful: int, wanted: int) -> Images:
    """Return the first images that can become guard images.

    Each takes its whole group out of training, so groups may take at most half of the images.
    """
    wanted = min(wanted, len(images) * wanted // max(useful + wanted, 1))
    if not wanted:
        return images[:0]
    untrained, taken = ~sets.trained_on(images), sets.reserved(images)
    room = max(len(images) // 2, wanted) - int(taken.sum())
    allowed = taken | whole_groups(sets.groups(images), untrained & ~taken, room)
    drawn = images[allowed & untrained][:wanted]
    if len(drawn) < wanted:
        _log.warning(
            "only %d random images could be drawn: the others, or their groups, have been trained "
            "on or are needed for training",
            len(drawn),
        )
    return drawn


def _compare(
    project: Project,
    domain: str,
    model: Model,
    images: Images,
    drawn: Images,
    free: Images,
    wanted: int,
) -> tuple[Images, Comparison | None]:
    """Take the first `free` images that the last round changed. The `drawn` ones count too."""
    earlier = version_before(project, domain)
    if earlier is None and wanted:
        raise InputError(
            f"--changed needs a round on {domain} whose parent version still has its weights"
        )
    if earlier is None or not (wanted or len(drawn)):
        return images[:0], None
    changes = Changes(project, earlier, model, images)
    checks = free[changes.among(free)][:wanted]
    if wanted and not len(checks):
        _log.warning("the last round changed none of these images' predictions")
    return checks, changes.record(Images.join([drawn, checks]))


def _useful(
    project: Project, model: Model, sets: Sets, domain: str, images: Images, count: int, seed: int
) -> Images:
    """Foreign images are wholly in doubt: a person may know better than the teacher."""
    if not 0 < count < len(images):
        return images[:count]
    config, own = project.config, slice(len(images))
    teaching = Teaching(open_teacher(project, config).to(model.device), sets, config)
    embeddings = embed_all(model, images).cpu()
    stream = teaching.stream(model, domain, images, embeddings, torch.ones(len(images)))
    guessed = pseudo_labels(stream, teaching.knowledge(domain), config.ldaucid_plus)
    return images[most_useful(stream.features()[own], guessed.confidence[own], count, seed)]


def _tasks(model: Model, sets: Sets, keys: Sequence[int]) -> list[Task]:
    best = logits_of(model, Images.at(sets.pictures, keys)).softmax(1).max(1)
    labels = [model.head.classes[label] for label in best.indices.tolist()]
    return list(map(Task, map(sets.pictures.file, keys), labels, best.values.tolist()))
