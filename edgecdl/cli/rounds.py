"""Commands that run rounds, and show or change their history."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click

from edgecdl.cli.common import (
    PATH,
    REFUSED,
    json_option,
    open_project,
    project_option,
    records,
    show,
    trains,
)
from edgecdl.model.intervals import describe_gain
from edgecdl.rounds.history import Refusal, RefusedError, Round, Version, ask_command

_LABELS_STAY = "People's labels stay in the library, for later rounds, until you `forget` them."
_PUBLISH = "Devices get it once you `publish` or `export` it."
_domain_option = click.option(
    "--domain", required=True, help="The site, season or camera. May be reused."
)


@click.command()
@click.argument("data", type=PATH)
@_domain_option
@trains
def learn(data: Path, project: Path, as_json: bool, **options: Any) -> None:
    """Train on labelled images: class folders or a CSV file.

    Example: edgecdl learn photos/day --domain day
    """
    run_round(lambda: open_project(project).learn(data, **options), as_json, project)


@click.command()
@click.argument("data", type=PATH, nargs=-1, required=True)
@_domain_option
@trains
def adapt(data: tuple[Path, ...], project: Path, as_json: bool, **options: Any) -> None:
    """Train on unlabelled images: folders, videos or packs.

    Example: edgecdl adapt card/DCIM gate-1.pack --domain night
    """
    run_round(lambda: open_project(project).adapt(data, **options), as_json, project)


@click.command()
@project_option
@json_option
def log(project: Path, as_json: bool) -> None:
    """List the versions and the refused candidates; * marks the current version.

    Example: edgecdl log
    """
    from edgecdl.fleet.facts import lifecycle_of

    opened = open_project(project)
    versions, history = opened.versions, opened.versions.history()
    lifecycle = lifecycle_of(opened)
    current, listed, rows = lifecycle.current, [], []
    for entry in history:
        is_current = isinstance(entry, Version) and entry.number == current
        pruned = isinstance(entry, Version) and versions.is_pruned(entry.number)
        state = lifecycle.state(entry.number) if isinstance(entry, Version) else None
        marks = {"current": is_current, "pruned": pruned, "state": state}
        listed.append(_describe(entry, project) | marks)
        rows.append({"": "*" * is_current, **_cells(entry, " (pruned)" * pruned, state)})
    show(as_json, listed, records(rows) or "No versions yet; `edgecdl learn` makes the first.")


@click.command()
@click.argument("version", type=int)
@project_option
@json_option
def revert(version: int, project: Path, as_json: bool) -> None:
    """Make VERSION current. Your next round starts from it; `publish` gives it to devices.

    Example: edgecdl revert 2
    """
    record = open_project(project).revert(version)
    show(as_json, _describe(record), f"Version {version} is current. {_PUBLISH} {_LABELS_STAY}")


def run_round(run: Callable[[], Version], as_json: bool, project: Path = Path()) -> None:
    try:
        version = run()
    except RefusedError as error:
        show(
            as_json, _describe(error.refusal, project), "\n".join(_refused(error.refusal, project))
        )
        raise click.exceptions.Exit(REFUSED) from None
    made = version.round
    lines = [f"Version {version.number} is current{_work(made)}", *_notes(made)]
    lines += [*_effect(version, project), _guard(version), _PUBLISH]
    show(as_json, _describe(version), "\n".join(lines))


def _refused(refusal: Refusal, project: Path) -> Iterator[str]:
    made = refusal.round
    verdict = (
        f"{made.domain} needs labels" if made.needs_labels else "The gate refused the candidate"
    )
    yield f"{verdict}, so version {refusal.parent} stays current."
    yield from (f"- {reason}" for reason in refusal.reasons)
    yield from _remarks(made)
    if made.needs_labels:
        yield f"Answer a few questions: {ask_command(refusal, project)}"
    if made.kind == "learn" and not made.dropped_labels:
        yield (
            f"Its new labels are kept, and join the next labelled round on {made.domain}; if they "
            "are wrong, correct them or `edgecdl forget` their images."
        )


def _effect(version: Version, project: Path) -> Iterator[str]:
    if not (effect := version.round.effect):
        return
    if effect.foreign:
        yield f"It set aside {effect.foreign} images that look like none of the classes."
    if effect.images:
        yield f"It changed {effect.changed:.1%} of the predictions on {effect.images} images."
    if effect.gain.count:
        yield f"Gain: {describe_gain(effect.gain)}."
    if effect.gain.low < 0 < effect.gain.high:
        command = ask_command(version, project, to_check=True)
        yield f"Whether that helped is unverified; to find out: {command}"


def _work(made: Round) -> str:
    if made.kind == "edit":
        return "."
    if made.kind == "verify":
        return f": all {made.held_out} images of {made.domain} are held out with its guard set."
    return (
        f": {made.method} on {made.images} images of {made.domain}, in {made.seconds:.0f} s on "
        f"{made.device}. It held out or left out {made.held_out} more."
    )


def _notes(made: Round) -> Iterator[str]:
    if made.new_classes:
        yield f"New classes: {', '.join(made.new_classes)}"
    if made.edit:
        yield f"In every domain, {_edits(made)}; `edgecdl revert` undoes that."
    yield from _remarks(made)


def _edits(made: Round) -> str:
    return ", ".join(
        f"{old} is now {new}" if new else f"{old} is removed" for old, new in made.edit.items()
    )


def _remarks(made: Round) -> Iterator[str]:
    if made.check:
        versions = f"Version {made.check.version} against version {made.check.earlier}"
        yield f"{versions}, on {made.domain}: {describe_gain(made.check.gain)}."
    if made.teacher:
        yield f"Teacher: {made.teacher}"
    if made.unreadable:
        yield f"UNREADABLE images skipped: {made.unreadable}"
    if made.dropped_labels:
        yield f"LABELLED images over the library's caps, and not kept: {made.dropped_labels}"


def _describe(entry: Version | Refusal, project: Path = Path()) -> dict[str, object]:
    accepted = (
        {"version": entry.number, "classes": entry.contents.classes}
        if isinstance(entry, Version)
        else {}
    )
    return {
        "version": None,
        "parent": entry.parent,
        "reasons": entry.reasons if isinstance(entry, Refusal) else [],
        "outcome": _verdict(entry),
        "next": ask_command(entry, project) if entry.round.needs_labels else None,
        "guard_accuracy": entry.guard_accuracy,
        **accepted,
        **entry.round.model_dump(),
    }


def _verdict(entry: Version | Refusal) -> str:
    if isinstance(entry, Version):
        return "accepted"
    return "needs labels" if entry.round.needs_labels else "refused"


def _cells(entry: Version | Refusal, note: str, state: str | None) -> dict[str, object]:
    return {
        "version": f"{entry.number}{note}" if isinstance(entry, Version) else "refused",
        "state": state or "-",
        "from": entry.parent or "-",
        "round": entry.round.kind,
        "domain": entry.round.domain or "-",
        "method": entry.round.method,
        "images": entry.round.images,
        "outcome": _outcome(entry),
    }


def _outcome(entry: Version | Refusal) -> str:
    if isinstance(entry, Refusal):
        return " ".join(entry.reasons)
    return ". ".join(filter(None, [_edits(entry.round), _guard(entry)]))


def _guard(version: Version) -> str:
    shares = (f"{name} {version.describe_guard(name)}" for name in version.guard_accuracy)
    return f"Guard accuracy: {'; '.join(shares) or 'unverified'}"


COMMANDS = [learn, adapt, log, revert]
