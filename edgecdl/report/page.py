"""Fill the template. It escapes every value, and the page can load nothing and run nothing."""

from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from edgecdl.fleet.alerts import alerts
from edgecdl.fleet.collecting import refresh
from edgecdl.fleet.facts import lifecycle_of
from edgecdl.fleet.roster import roster
from edgecdl.model.inference import choose_device
from edgecdl.model.intervals import Estimate
from edgecdl.project import Project
from edgecdl.report import charts
from edgecdl.report.findings import confusion, last_shift
from edgecdl.rounds.history import Version, now
from edgecdl.store.training import open_version
from edgecdl_runtime.system.files import PathLike, check_output, write_atomically

_CYCLES = 14


def write_report(
    project: Project, output: PathLike, *, images: bool = False, device: str | None = None
) -> None:
    """The page holds none of the user's images unless `images` is set."""
    check_output(Path(output))
    if project.devices.admitted():
        refresh(project)
    current, history = project.versions.record(project.existing()), project.versions.history()
    state, sets = open_version(project, current.number)
    state.model.to(choose_device(device))
    environment = Environment(
        loader=PackageLoader("edgecdl.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["percent"] = lambda share: f"{share:.1%}"
    environment.filters["when"] = lambda time: time[:16].replace("T", " ")
    page = environment.get_template("page.html").render(
        name=project.folder.resolve().name,
        made=now(),
        backbone=project.versions.backbone,
        current=current,
        estimate=Estimate.of,
        history=history,
        lines=charts.accuracy_lines([entry for entry in history if isinstance(entry, Version)]),
        size=(charts.WIDTH, charts.HEIGHT),
        confusion=confusion(state, sets, images=images),
        shift=last_shift(project, state, sets),
        devices=roster(project),
        live=lifecycle_of(project).live,
        alerts=alerts(project),
        cycles=project.cycles.newest(_CYCLES),
        set_aside=project.inbox.set_aside_files(),
    )
    write_atomically(Path(output), page.encode(errors="replace"))
