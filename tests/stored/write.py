"""Store a small fleet at the project's present schema: `python -m tests.stored.write`."""

import json
import shutil
import tarfile
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

import timm
import torch
from safetensors.torch import save_file

from edgecdl import Project, RefusedError
from edgecdl.fleet import publish, rekey, run_cycle
from edgecdl.labelling import export_labels
from edgecdl.store.versions import Foundation
from edgecdl_runtime import Device
from edgecdl_runtime.device.settings import Camera
from edgecdl_runtime.device.watching import watch
from edgecdl_runtime.formats.enrolment import Enrolment
from tests.stored.describe import describe
from tests.support import QUICK, SIZE, configure, feed, frames, write_domain

BACKBONE = "test_efficientnet"
LIVE = 8  # channels of each layer; the rest stay zero in training too, and so compress
SETTINGS = {
    "source": "rtsp://camera/belt",
    "exchange": "/media/stick",
    "region": (0.1, 0, 1, 0.9),
    "max_samples": 500,
    "max_mib": 64,
    "daily_mib": 256,
    "cameras": {"door": {"source": "/dev/video0", "regions": {"left": (0, 0, 0.5, 1)}}},
    "events": {"hold_seconds": 0, "hold_frames": 1},
}


def write_weights(path):
    torch.manual_seed(0)
    network = timm.create_model(BACKBONE, num_classes=0)
    for weight in network.parameters():
        if weight.dim() == 4:
            weight.data[LIVE:], weight.data[:, LIVE:] = 0, 0
    images = torch.stack([torch.from_numpy(frame) for frame in frames(0, 30)]) / 64 - 2
    for _ in range(50):  # BatchNorm takes their statistics
        network(images.permute(0, 3, 1, 2))
    save_file(network.state_dict(), path)
    return path


def with_groups(folder):
    rows = (f"{file},{file.parent.name},take {file.stem}" for file in sorted(folder.glob("*/*")))
    (folder / "list.csv").write_text("\n".join(["path,label,group", *rows]))
    return folder / "list.csv"


def train(root, scratch):
    """Every method, a pruned version, a refusal, a release, edits and a label export."""
    weights = write_weights(scratch / "weights.safetensors")
    project = Project.init(root / "project", BACKBONE, SIZE, weights, teacher="none")
    memory = {"replay_per_class": 2, "versions": 1}
    project = configure(project, **QUICK | {"memory": memory, "gate": {"enabled": False}})
    dusk = write_domain(scratch / "dusk", 2, 7, light=0.4)
    project.learn(with_groups(write_domain(scratch / "day", 1, 14)), "day", epochs=30)
    publish(project)
    project.adapt(dusk, "dusk")
    project.adapt(dusk, "dusk", method="ldaucid")
    project = configure(project, gate={"enabled": True})
    project.learn(write_domain(scratch / "fog", 3, 7, light=0.7), "brume épaisse", method="duct")
    with suppress(RefusedError):
        project.adapt(dusk / "rows", "dusk")
    project.rename_class("rows", "lines")
    project.rename_class("lines", "rows")
    export_labels(project, root / "to-label", [dusk], domain="dusk", count=3)
    return project


def deploy(root, scratch, project):
    """A device that rolled a trial back, with samples on the host, on their way, and new."""
    exchange, file = project.folder / "exchange", scratch / "camera.json"
    project.enroll("stolen", scratch / "stolen.json")
    project.revoke("stolen")
    project.enroll("camera", file, domain="dusk")
    project.assign("camera", "door", camera="door")
    file.write_bytes(Enrolment.read(file).model_copy(update={"exchange": "/mnt/fleet"}).to_json())
    Device.init(root / "device", file).settings.change(root / "device", **SETTINGS)
    with Device(root / "device", "cpu") as device:
        device.sync(exchange)
        half = {"precision": "fp16", "target": "cpu"}
        trial = publish(configure(project, publish=half), ["camera"])
        shutil.copy(project.releases.bundle(trial.release), root / "model.edgecdl")
        rekey(project)
        device.sync(exchange)
        device.rollback()
        feed(device, frames(4, 4, light=0.4))
        device.pack(root / "camera.pack")
        device.sync(exchange)
        project.exchange().write("packs/junk.pack", b"junk")
        run_cycle(project)
        feed(device, frames(5, 3, light=0.4))
        device.sync(exchange)
        feed(device, frames(6, 2, light=0.4))
        door = {"door": Camera(source=str(root / "images/rows"))}
        device.settings = device.settings.model_copy(update={"source": None, "cameras": door})
        list(watch(device, door, threading.Event()))


def anonymous(member):
    member.uid = member.gid = member.mtime = 0
    member.uname = member.gname = ""
    return member


def main():
    path = Path(__file__).with_name(f"schema-{Foundation.model_fields['schema_number'].default}")
    with tempfile.TemporaryDirectory() as folder:
        (root := Path(folder, "stored")).mkdir()
        write_domain(root / "images", 7, per_class=2)
        deploy(root, root.parent, train(root, root.parent))
        with tarfile.open(f"{path}.tar.xz", "x:xz", preset=9) as archive:
            archive.add(root, ".", filter=anonymous)
        path.with_suffix(".json").write_text(json.dumps(describe(root), indent=1) + "\n")


if __name__ == "__main__":
    main()
