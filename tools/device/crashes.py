"""Kill a device at random moments, and fail each of its writes in turn. It must come through.

After each, the device must start, run a whole model no older than the last that was installed,
and sync every sample that it had reported as committed.
"""

import json
import random
import shutil
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import click
from nacl.signing import SigningKey

from edgecdl.cli.common import PATH
from edgecdl_runtime import Device
from edgecdl_runtime.device.buffer import Buffer
from edgecdl_runtime.formats.archive import public_key
from edgecdl_runtime.formats.enrolment import Enrolment
from edgecdl_runtime.formats.pack import Pack
from edgecdl_runtime.frames.folders import find_images
from tools.common import Tool

_TASKS = ("run", "pack", "sync", "install")
_WRITES = ("write", "pwrite64", "fsync", "fdatasync", "rename", "unlink")


def work(out: Path, task: str, images: list[Path]) -> None:
    """Do one task, and report each commit once it has returned."""
    with Device(out / "state", "cpu") as device:
        device.classifier  # noqa: B018 - loaded now, so that kills land among the writes
        (out / "ready").symlink_to("ready")  # reports are links, since a write to a pipe could fail
        if task == "run":
            for start in range(0, len(images), 3):
                for image in images[start : start + 3]:
                    device.predict(image)
                device.flush()
                count = len(Buffer(device.state, device.settings).contents().samples)
                (out / f"reported-{start:03}").symlink_to(str(count))
        elif task == "pack":
            device.pack(out / "made.pack")
        elif task == "sync":
            device.sync(out / "exchange")
        else:
            device.install(out / "2.edgecdl")
            (out / "installed").symlink_to("2")
    (out / "done").symlink_to("done")


def prepare(project: Path, out: Path, images: list[Path]) -> None:
    """Make two releases from a copy of the project, and a device that has classified a little."""
    from edgecdl import Project

    shutil.rmtree(out / "start", ignore_errors=True)
    (start := out / "start").mkdir(0o700, parents=True)
    copy = Project(shutil.copytree(project, start / "project"))
    for number in (1, 2):
        copy.export(start / f"{number}.edgecdl")
    copy.enroll("crashes", start / "enrolment.json")
    (start / "project.key").write_bytes(bytes(copy.devices.signing_key()))
    shutil.rmtree(copy.folder)
    (start / "exchange").mkdir()
    with Device.init(start / "state", start / "enrolment.json") as device:
        device.install(start / "1.edgecdl")
        for image in images:
            device.predict(image)


def launch(out: Path, task: str, images: list[Path], *prefix: str) -> subprocess.Popen[bytes]:
    shutil.rmtree(out / "trial", ignore_errors=True)
    shutil.copytree(out / "start", out / "trial")
    program = (
        "import sys, pathlib, tools.device.crashes as c; P = pathlib.Path; o, t, *i = sys.argv[1:]"
    )
    command = [sys.executable, "-B", "-c", f"{program}; c.work(P(o), t, list(map(P, i)))"]
    return subprocess.Popen(
        [*prefix, *command, out / "trial", task, *images], stderr=subprocess.PIPE
    )


def delivered(trial: Path) -> set[bytes]:
    """Return the samples of the packs in the exchange, opened as the host would."""
    key = SigningKey((trial / "project.key").read_bytes())
    device = public_key(Enrolment.read(trial / "enrolment.json").signing_key())
    files = (trial / "exchange").rglob("*.pack")
    packs = [
        Pack.from_bytes(file.read_bytes(), str(file), [key], lambda _: device) for file in files
    ]
    return {sample.image for pack in packs for sample in pack.samples}


def verify(out: Path, before: tuple[int, set[bytes]], image: Path) -> None:
    trial, (release, samples) = out / "trial", before
    with Device(trial / "state", "cpu") as device:
        status = device.status()
        device.sync(trial / "exchange")
        kept = delivered(trial)
        device.predict(image)
    reported = max((int(link.readlink().name) for link in trial.glob("reported-*")), default=0)
    allowed = {release + 1} if (trial / "installed").is_symlink() else {release, release + 1}
    if status.problems or status.release not in allowed or samples - kept or len(kept) < reported:
        raise click.ClickException(f"{trial} has {len(kept)} of {reported} samples, and {status}")
    made = trial / "made.pack"
    if made.exists() and made.stat().st_size < sum(map(len, samples)):
        raise click.ClickException(f"{made} is not whole")


def kills(out: Path, images: list[Path], count: int, seed: int) -> Iterator[str]:
    """Yield a task each time that a kill has landed in the middle of it."""

    def started(task: str) -> tuple[subprocess.Popen[bytes], float]:
        process = launch(out, task, images)
        while not (out / "trial/ready").is_symlink() and process.poll() is None:
            time.sleep(0.0002)
        return process, time.perf_counter()

    draw, seconds = random.Random(seed), {}
    for task in _TASKS:
        process, start = started(task)
        while not (out / "trial/done").is_symlink():
            if process.poll():
                raise click.ClickException(process.communicate()[1].decode())
            time.sleep(0.0002)
        seconds[task] = time.perf_counter() - start
        process.communicate()
    while count:
        process, _ = started(task := _TASKS[count % len(_TASKS)])
        time.sleep(draw.uniform(0, seconds[task]))
        process.kill()
        process.communicate()
        if (out / "trial/done").is_symlink():
            seconds[task] *= 0.9
        else:
            count -= 1
            yield task


def failures(out: Path, images: list[Path]) -> Iterator[str]:
    """Yield a task each time that strace has failed one of its system calls."""
    log = out / "strace.log"
    for task in _TASKS:
        for call in _WRITES:
            for number in range(1, sys.maxsize):
                fault = (
                    f"inject={call}:error={'ENOSPC' if 'write' in call else 'EIO'}:when={number}"
                )
                strace = ["strace", "-o", str(log), "-e", f"trace={call}", "-e", fault]
                launch(out, task, images, *strace).communicate()
                if "INJECTED" not in log.read_text():
                    break
                yield task


@click.command(cls=Tool)
@click.argument("project", type=PATH)
@click.argument("data", type=PATH)
@click.option("--out", type=PATH, required=True, help="A scratch folder.")
@click.option("--kills", "count", type=click.IntRange(0), default=200)
@click.option("--no-failures", is_flag=True, help="Leave out the part that needs strace.")
@click.option("--seed", type=int, default=0)
def main(project: Path, data: Path, out: Path, count: int, no_failures: bool, seed: int) -> None:
    """Use a PROJECT's current version on the images under DATA."""
    images = random.Random(seed).sample(find_images(data), 12)
    prepare(project, out, images[:6])
    device = Device(shutil.copytree(out / "start/state", out / "before", dirs_exist_ok=True))
    (out / "before.pack").unlink(missing_ok=True)
    before = device.status().release, {s.image for s in device.pack(out / "before.pack").samples}
    trials = {"kills": kills(out, images[6:], count, seed)}
    if not no_failures:
        trials["failed writes"] = failures(out, images[6:])
    for name, tasks in trials.items():
        counts: Counter[str] = Counter()
        for task in tasks:
            verify(out, before, images[0])
            counts[task] += 1
        click.echo(f"It came through {counts.total()} {name}: {json.dumps(counts)}")


if __name__ == "__main__":
    main()
