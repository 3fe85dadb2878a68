"""Tell the owner of alerts, by a webhook or a command: once, and again after a week.

What cannot be delivered is tried again by the next cycle. No failure here fails a cycle.
"""

import html
import json
import logging
import subprocess
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from edgecdl.fleet.alerts import Alert, failures, standing_alerts
from edgecdl.fleet.metrics import write_metrics
from edgecdl.project import Project
from edgecdl.rounds.history import hours_since, now
from edgecdl.store.cycles import CycleRecord
from edgecdl_runtime.errors import DeliveryError, EdgecdlError, InputError
from edgecdl_runtime.system.web import post_json

_log = logging.getLogger(__name__)
_SECONDS = 30  # that a delivery may take
_REMINDER_HOURS = 7 * 24

_Channel = Callable[[str, Sequence[Alert]], None]


def notify(project: Project, record: CycleRecord) -> None:
    """Send what is new after this cycle, in one message, and write the metrics."""
    try:
        if channels := _channels(project):
            _send_new(project, channels, record)
    except (EdgecdlError, OSError) as error:
        _log.warning("alerts may be sent twice: %s", error)
    try:
        if path := project.config.monitoring.metrics_file:
            write_metrics(project, project.folder / path)
    except (EdgecdlError, OSError) as error:
        _log.warning("the metrics were not written: %s", error)


def send_test(project: Project) -> list[str]:
    """Return the channels that took a message, or raise why one did not."""
    if not (channels := _channels(project)):
        raise InputError("set monitoring.webhook or monitoring.command in edgecdl.toml first")
    test, errors = Alert("waiting", "test", "This is a test. Alerts will come this way."), []
    for send in channels.values():
        try:
            send(_name(project), [test])
        except DeliveryError as error:
            errors.append(str(error))
    if errors:
        raise DeliveryError("; ".join(errors))
    return list(channels)


def _send_new(project: Project, channels: dict[str, _Channel], record: CycleRecord) -> None:
    found, told, standing = failures(record), project.cycles.told(), {}
    try:
        found += standing_alerts(project)
    except (EdgecdlError, OSError) as error:  # the cycle's own failure must still go out
        _log.warning("some alerts cannot be judged: %s", error)
        standing = dict(told)
    for name, send in channels.items():
        keyed = {f"{name}: {alert.identity}": alert for alert in found}
        fresh = {
            key
            for key in keyed.keys() & told.keys()
            if abs(hours_since(told[key])) < _REMINDER_HOURS
        }
        standing |= {key: told[key] for key in fresh}
        if new := {key: alert for key, alert in keyed.items() if key not in fresh}:
            try:
                send(_name(project), list(new.values()))
                standing |= dict.fromkeys(new, now())
            except DeliveryError as error:
                _log.warning("%s; the next cycle will try again", error)
    with project.managing():
        project.cycles.set_told(standing)


def _channels(project: Project) -> dict[str, _Channel]:
    config, found = project.config.monitoring, dict[str, _Channel]()
    if config.webhook:
        found["webhook"] = partial(_post, config.webhook)
    if config.command:
        found["command"] = partial(_run, config.command, project.folder)
    return found


def _name(project: Project) -> str:
    return project.folder.resolve().name


def _text(project: str, alerts: Sequence[Alert]) -> str:
    return "\n".join([f"edgecdl project {project}:", *(f"- {alert.text}" for alert in alerts)])


def _post(url: str, project: str, alerts: Sequence[Alert]) -> None:
    listed = [
        {"kind": found.kind, "subject": found.subject, "text": found.text} for found in alerts
    ]
    # Chat servers read `text` as markup, in which <…> can be a link or call everyone.
    text = html.escape(_text(project, alerts), quote=False)
    body = json.dumps({"project": project, "text": text, "alerts": listed}).encode()
    post_json(url, body, _SECONDS)


def _run(command: list[str], folder: Path, project: str, alerts: Sequence[Alert]) -> None:
    """Any word of it may hold a secret, and its output must not mix with the cycle's JSON."""
    text = f"{_text(project, alerts)}\n".encode(errors="replace")
    try:
        done = subprocess.run(
            command,
            input=text,
            stdout=subprocess.DEVNULL,
            cwd=folder,
            timeout=_SECONDS,
            check=False,
        )
        cause = f"exit code {done.returncode}" if done.returncode else None
    except subprocess.TimeoutExpired:
        cause = f"it took over {_SECONDS} s"
    except (OSError, ValueError) as error:
        cause = f"{getattr(error, 'strerror', 'it has a null byte')}; list each word apart"
    if cause:
        raise DeliveryError(f"monitoring.command failed ({cause})")
