"""Commands that show how an unattended project is doing."""

from dataclasses import asdict
from pathlib import Path

import click

from edgecdl.cli.common import PATH, json_option, open_project, project_option, records, show


@click.command()
@click.option("-n", "count", type=click.IntRange(1), default=20, help="How many. Default: 20.")
@project_option
@json_option
def cycles(count: int, project: Path, as_json: bool) -> None:
    """List the latest cycles, and how each ended.

    Example: edgecdl cycles -n 5
    """
    found = open_project(project).cycles.newest(count).items()
    listed = [{"cycle": n, **record.model_dump(exclude={"schema_number"})} for n, record in found]
    rows = [
        {
            "cycle": n,
            "started": record.started,
            "samples": record.samples,
            "outcome": record.summary(),
        }
        for n, record in found
    ]
    show(as_json, listed, records(rows) or "No cycles yet; `edgecdl cycle` runs one.")


@click.command()
@click.option("--test", is_flag=True, help="Send a test to the webhook and the command instead.")
@project_option
@json_option
def alerts(test: bool, project: Path, as_json: bool) -> None:
    """List what needs you now. Cycles send the same to monitoring.webhook and monitoring.command.

    Example: edgecdl alerts --test
    """
    from edgecdl.fleet.alerts import alerts as standing
    from edgecdl.fleet.collecting import refresh
    from edgecdl.fleet.notifying import send_test

    opened = open_project(project)
    if test:
        channels = send_test(opened)
        show(as_json, {"sent": channels}, f"Sent a test to the {' and the '.join(channels)}.")
        return
    refresh(opened)
    found = standing(opened)
    text = "\n".join(f"{alert.kind}: {alert.text}" for alert in found) or "All is well."
    show(as_json, list(map(asdict, found)), text)


@click.command()
@click.option("-o", "--output", type=PATH, help="The file to write. Default: standard output.")
@project_option
def metrics(output: Path | None, project: Path) -> None:
    """Give the host's state as Prometheus metrics.

    Example: edgecdl metrics -o /var/lib/prometheus/node-exporter/edgecdl.prom
    """
    from edgecdl.fleet.metrics import metrics as text_of
    from edgecdl.fleet.metrics import write_metrics

    if output:
        write_metrics(open_project(project), output)
    else:
        click.echo(text_of(open_project(project)), nl=False)


COMMANDS = [cycles, alerts, metrics]
