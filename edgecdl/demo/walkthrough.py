"""Learn two domains, deploy, meet a third on the device, adapt to it and deploy again."""

import logging
import tempfile
from dataclasses import dataclass
from pathlib import Path

from edgecdl.demo.digits import MNIST, NIGHT, UCI, write_digits
from edgecdl.evaluation import evaluate_export
from edgecdl.methods.training import choose_device
from edgecdl.project import Project
from edgecdl_runtime import Device
from edgecdl_runtime.errors import InputError
from edgecdl_runtime.sources import find_images

_log = logging.getLogger(__name__)
_BACKBONE = "resnet18.a1_in1k"
_IMAGE_SIZE = 48
_EPOCHS = 6
_DOMAINS = (MNIST, UCI, NIGHT)


@dataclass(frozen=True)
class Stage:
    title: str
    accuracy: dict[str, float]  # by domain, on its test images


@dataclass(frozen=True)
class Demo:
    folder: Path
    stages: list[Stage]


def run_demo(out: Path | None, device: str | None, seed: int) -> Demo:
    choose_device(device)
    if out and out.exists() and (out.is_file() or any(out.iterdir())):
        raise InputError(f"{out} is not an empty folder; name a new one with --out")
    folder = out or Path(tempfile.mkdtemp(prefix="edgecdl-demo-", dir="."))
    data = folder / "data"
    _log.info("Making a project with %s at %d px", _BACKBONE, _IMAGE_SIZE)
    project = Project.init(folder / "project", _BACKBONE, _IMAGE_SIZE)
    write_digits(data)

    def measure(title: str) -> Stage:
        scores = {name: project.evaluate(data / name / "test", device=device) for name in _DOMAINS}
        return Stage(title, {name: result.accuracy for name, result in scores.items()})

    stages = []
    for domain in (MNIST, UCI):
        _log.info("Learning %s from labelled images", domain)
        project.learn(data / domain / "train", domain, epochs=_EPOCHS, device=device, seed=seed)
        stages.append(measure(f"learn {domain}"))

    _log.info("Exporting a bundle and installing it on a device")
    project.enroll("camera-1", folder / "camera-1.json", domain=NIGHT)
    with Device.init(folder / "device", folder / "camera-1.json") as camera:
        camera.install(project.export(folder / "first.edgecdl").path)
        _log.info("Classifying frames from a simulated night camera")
        for frame in find_images(data / NIGHT / "train"):
            camera.predict(frame)
        status = camera.status()
        _log.info("Buffered %d samples; drifted: %s", status.buffer_samples, status.drifted)
        camera.pack(folder / "camera-1.pack")

        _log.info("Adapting to the device's pack, without labels")
        project.adapt(folder / "camera-1.pack", NIGHT, epochs=_EPOCHS, device=device, seed=seed)
        stages.append(measure(f"adapt {NIGHT}"))

        _log.info("Exporting and installing the adapted model")
        bundle = project.export(folder / "second.edgecdl").path
        camera.install(bundle)
    project.export(folder / "model.onnx")
    deployed = {name: evaluate_export(bundle, data / name / "test").accuracy for name in _DOMAINS}
    return Demo(folder, [*stages, Stage("the installed bundle", deployed)])
