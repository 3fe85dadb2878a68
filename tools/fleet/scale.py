"""Time the collection of packs from many simulated devices."""

import resource
import time
from itertools import islice
from pathlib import Path

import click

from edgecdl import Project
from edgecdl.cli.common import PATH
from edgecdl.fleet import collect, publish
from edgecdl_runtime.exchange import pack_path
from edgecdl_runtime.formats.enrolment import Enrolment
from edgecdl_runtime.formats.pack import Pack, pack_name
from tools.benchmark.setting import configure
from tools.common import Tool, markdown_table
from tools.device.common import copy_of, new_device
from tools.device.soak import crops


def send_packs(project: Project, data: Path, out: Path, devices: int, samples: int) -> None:
    """Each device signs and seals its own copy of one real pack."""
    bundle = project.releases.bundle(publish(project).release)
    with new_device(project, bundle, out / "state") as real:
        for frame in islice(crops(data, project.image_size), samples):
            real.predict(frame)
        made = real.pack(out / "state/real.pack")
    for name in (f"device-{number}" for number in range(devices)):
        project.enroll(name, path := out / f"state/{name}.json")
        pack = Pack(made.manifest.model_copy(update={"device": name}), made.samples)
        signed = pack.to_bytes(Enrolment.read(path))
        project.exchange().write(pack_path(name, pack_name(pack.manifest)), signed)


@click.command(cls=Tool)
@click.argument("project", type=PATH)
@click.argument("data", type=PATH)
@click.option("--out", type=PATH, required=True, help="A scratch folder.")
@click.option("-n", "sizes", type=int, multiple=True, default=[100, 1000], help="Devices.")
@click.option("--samples", type=click.IntRange(1), default=40, help="In each pack.")
def main(project: Path, data: Path, out: Path, sizes: list[int], samples: int) -> None:
    """Use a copy of PROJECT, with frames cut from DATA. Memory is this whole process's peak."""
    rows = []
    for devices in sizes:
        copy = copy_of(project, out)
        copy = configure(copy.folder, copy.config.model_copy(update={"exchange": "exchange"}))
        send_packs(copy, data, out, devices, samples)
        started = time.perf_counter()
        found, seconds = collect(copy), time.perf_counter() - started
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 // 10**6
        rows.append([found.packs, found.samples, f"{seconds:.1f}", peak])
    click.echo(markdown_table(["packs", "samples", "seconds", "peak memory, MB"], rows))


if __name__ == "__main__":
    main()
