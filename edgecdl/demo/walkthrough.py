"""Learn two domains, publish, meet a third on a fleet of cameras, and adapt to it."""

import logging
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np

from edgecdl.config import NO_TEACHER
from edgecdl.data.listing import read_listing
from edgecdl.demo.answers import answer
from edgecdl.demo.digits import MNIST, NIGHT, UCI, write_digits
from edgecdl.fleet import collect, publish, run_cycle
from edgecdl.labelling import export_labels, import_labels
from edgecdl.model.evaluation import Evaluation, evaluate_export
from edgecdl.model.inference import choose_device
from edgecdl.project import Project
from edgecdl.report import write_report
from edgecdl_runtime import Device
from edgecdl_runtime.errors import InputError
from edgecdl_runtime.frames.folders import find_images
from edgecdl_runtime.frames.images import Picture
from edgecdl_runtime.system.files import is_vacant

_log = logging.getLogger(__name__)
_BACKBONE = "resnet18.a1_in1k"
_IMAGE_SIZE = 48
_EPOCHS = 6
_QUESTIONS = 30
_DOMAINS = (MNIST, UCI, NIGHT)


@dataclass(frozen=True)
class Stage:
    title: str
    accuracy: dict[str, float]  # by domain, on its test images
    estimates: dict[str, str]  # the same in words, with counts and intervals

    @classmethod
    def of(cls, title: str, scores: Mapping[str, Evaluation]) -> "Stage":
        accuracy = {name: found.accuracy for name, found in scores.items()}
        return cls(title, accuracy, {name: str(found.estimate) for name, found in scores.items()})


@dataclass(frozen=True)
class Demo:
    folder: Path
    stages: list[Stage]
    report: Path


def run_demo(out: Path | None, device: str | None, seed: int) -> Demo:
    choose_device(device)
    if out and not is_vacant(out):
        raise InputError(f"{out} is not an empty folder; name a new one with --out")
    folder = out or Path(tempfile.mkdtemp(prefix="edgecdl-demo-", dir="."))
    data = folder / "data"
    _log.info("Making a project with %s at %d px", _BACKBONE, _IMAGE_SIZE)
    project = Project.init(folder / "digits", _BACKBONE, _IMAGE_SIZE, teacher=NO_TEACHER)
    write_digits(data)

    def measure(title: str) -> Stage:
        scores = {name: project.evaluate(data / name / "test", device=device) for name in _DOMAINS}
        return Stage.of(title, scores)

    stages = []
    for domain in (MNIST, UCI):
        _log.info("Learning %s from labelled images", domain)
        project.learn(data / domain / "train", domain, epochs=_EPOCHS, device=device, seed=seed)
        stages.append(measure(f"learn {domain}"))

    _log.info("Publishing to three simulated night cameras, one of them with its lens covered")
    publish(project)
    cameras = [_enrol(project, folder, f"camera-{number}") for number in (1, 2, 3)]
    night: list[Picture] = [*sorted(find_images(data / NIGHT / "train"), key=attrgetter("name"))]
    covered: list[Picture] = [np.zeros((28, 28), np.uint8)] * 100
    for camera, frames in zip(cameras, (night[::2], night[1::2], covered), strict=True):
        _shift(camera, frames)

    _log.info("Running a cycle on their packs. The demo has no teacher, so it may need labels")
    for decision in run_cycle(project, epochs=_EPOCHS, device=device, seed=seed).decisions:
        _log.info("%s", " ".join([f"{decision.domain}: {decision.outcome}.", *decision.reasons]))
    stages.append(measure(f"cycle: adapt {NIGHT}"))

    _log.info("Asking %d questions, which the data set's own labels answer", _QUESTIONS)
    options: dict[str, Any] = {"device": device, "seed": seed}
    export_labels(project, folder / "to-label", domain=NIGHT, count=_QUESTIONS, random=0, **options)
    answer(folder / "to-label", read_listing(data / NIGHT / "train", []))
    import_labels(project, folder / "to-label", epochs=_EPOCHS, **options)
    publish(project)
    stages.append(measure(f"{_QUESTIONS} answers"))

    _log.info("Syncing the cameras, and writing the report")
    for camera, frames in zip(cameras, (night[1::2], night[::2], covered), strict=True):
        _shift(camera, frames)
    collect(project)
    write_report(project, folder / "report.html", device=device)
    bundle = project.releases.bundle(cameras[0].status().release or 0)
    deployed = {name: evaluate_export(bundle, data / name / "test") for name in _DOMAINS}
    return Demo(
        folder, [*stages, Stage.of("the cameras' bundle", deployed)], folder / "report.html"
    )


def _enrol(project: Project, folder: Path, name: str) -> Device:
    project.enroll(name, folder / f"{name}.json", domain=NIGHT)
    return Device.init(folder / name, folder / f"{name}.json")


def _shift(camera: Device, frames: Iterable[Picture]) -> None:
    """Fetch the newest release, classify the frames, and send what was gathered."""
    with camera:
        camera.sync()
        for frame in frames:
            camera.predict(frame)
        camera.sync()
