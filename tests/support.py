"""Small pictures that a tiny network learns in seconds, and ways to run the command."""

import hashlib
import json
import shutil
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import contextmanager
from http.server import ThreadingHTTPServer
from pathlib import Path
from subprocess import PIPE

import av
import numpy as np
import pytest
import timm
import torch
from click.testing import CliRunner
from PIL import Image
from safetensors.torch import save_file

from edgecdl import Project
from edgecdl.cli import main
from edgecdl.data.pictures import fingerprint
from edgecdl.data.sets import Images, Labelled
from edgecdl.store import states
from edgecdl.store.training import open_version
from edgecdl_runtime import Device
from edgecdl_runtime.frames.images import prepare
from edgecdl_runtime.statistics.gmm import Gmm
from edgecdl_runtime.statistics.summary import Statistics

SIZE = 32
DUSK = 0.55  # of the light
CLASSES = ("checks", "columns", "rows")
QUICK = {
    "learn": {"epochs": 6, "batch_size": 16, "rate": 5e-4, "head_rate": 5e-3},
    "adapt": {"epochs": 2, "batch_size": 16},
    "ldaucid": {"confidence": 0.5},
    "gate": {"max_doubt": 1.0, "adapt_risk": 1e-9},  # a tiny network is unsure, and erratic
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


def statistics_of(embeddings, labels, model="m", classes=3):
    gmm = Gmm.fit(model, np.asarray(embeddings, float), np.asarray(labels, int), classes)
    return Statistics(frames=gmm, distinct=gmm.counts, blank=0, frozen=0, recent=gmm, peak=0)


def frames(seed, count, classes=CLASSES, light=1.0):
    random = np.random.default_rng(seed)
    return [picture(classes[number % len(classes)], random, light) for number in range(count)]


def feed(device, pictures):
    """Classify the pictures and commit them; return their labels."""
    labels = [device.predict(frame).label for frame in pictures]
    device.flush()
    return labels


def send(device, pictures):
    feed(device, pictures)
    device.sync()
    return device


def enrol(project, name, domain=None, *, sync=True):
    """Return a new device, beside the project's folder."""
    project.enroll(name, project.folder.with_name(f"{name}.json"), domain=domain)
    device = Device.init(project.folder.with_name(name), project.folder.with_name(f"{name}.json"))
    if sync:
        device.sync()
    return device


def write_video(path, pictures, codec="png", pixels="rgb24", rotation=0, **flips):
    with av.open(str(path), "w") as video:
        height, width = pictures[0].shape[:2]
        stream = video.add_stream(codec, 25, height=height, width=width, pix_fmt=pixels)
        if rotation or flips:
            stream.set_display_rotation(rotation, **flips)
        for frame in pictures:
            video.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        video.mux(stream.encode())
    return path


def start(*arguments, **options):
    """Start the command in a process of its own."""
    command = [sys.executable, "-m", "edgecdl", *map(str, arguments)]
    return subprocess.Popen(command, stdout=PIPE, stderr=PIPE, text=True, **options)


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


def program(name):
    """Return a server or tool that `make test` installs, or else one on the PATH."""
    found = shutil.which(name, path=f"{sys.prefix}/servers/bin:/usr/sbin") or shutil.which(name)
    return found or pytest.skip(f"{name} is not installed; see docs/architecture.md")


@contextmanager
def serving(handler):
    """Run an HTTP server on loopback, and yield its port."""
    handler.log_message = lambda *_: None
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


def write_weights(path, backbone):
    torch.manual_seed(0)
    save_file(timm.create_model(backbone, num_classes=0).state_dict(), path)
    return path


def new_project(folder, backbone="test_resnet"):
    weights = write_weights(folder.with_name(f"{folder.name}.safetensors"), backbone)
    return configure(Project.init(folder, backbone, SIZE, weights, teacher="none"), **QUICK)


def configure(project, **sections):
    (project.folder / "edgecdl.toml").write_text(project.config.override(**sections).to_toml())
    return Project(project.folder)


def load(project, version):
    return states.load(project.versions, version)


def sets_of(project):
    """Return the library as the current version sees it."""
    return open_version(project, project.existing())[1]


def labels_of(project):
    """Return people's labels by their images' keys."""
    catalogue = project.catalogue()
    readings = {item.key: catalogue.read(item) for item in catalogue}
    return {key: reading.name for key, reading in readings.items() if reading.by_person}


def key_of(picture):
    return fingerprint(prepare(picture, SIZE).tobytes())


def answer(folder, *sources):
    """Correct a label export from the class folders that its images came from."""
    truth = {key_of(path): path.parent.name for root in sources for path in root.rglob("*.png")}
    for path in list(folder.rglob("*.png")):
        path.rename(folder / truth[key_of(path)] / path.name)
    return folder


def roles(project, domain=None):
    """Count the library's images by their role."""
    kept = [item for item in project.catalogue() if item.has_pixels]
    return Counter(item.role for item in kept if domain in (None, item.domain))


def run(*arguments):
    return CliRunner().invoke(main, [str(part) for part in arguments], catch_exceptions=False)


def run_json(*arguments):
    result = run(*arguments, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def snapshot(folder):
    """Return the hash of every file under `folder`."""
    files = [
        path for path in folder.rglob("*") if path.is_file() and not path.name.endswith(".lock")
    ]
    return {path: hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


def other_runtime(name):
    """Return the environment in which Python loads another ONNX Runtime, that make installed."""
    folder = Path(sys.prefix, "runtimes", name)
    if not folder.is_dir():
        pytest.skip(f"{folder} is missing; `make test` installs it where there is a wheel")
    return {"PYTHONPATH": str(folder)}
