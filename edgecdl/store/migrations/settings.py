"""Bring `edgecdl.toml` up to date.

Schema 1 wrote every default into it, where it would hold off any better one.
"""

import logging
import re
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError

from edgecdl.config import Config, Section, default_line, read_toml
from edgecdl_runtime.system.files import remove_partial_files, write_atomically

_log = logging.getLogger(__name__)
_RETIRED = {"ldaucid_plus.witness": 0.4, "ldaucid_plus.replay_styles": 0.3, "gate.min_breadth": 0.6}
_DEFAULTS: dict[str, Any] = {
    "exchange": "exchange",
    "training": {
        "precision": "auto",
        "optimiser": "adamw",
        "weight_decay": 0.0005,
        "relative_rates": True,
        "min_crop": 0.6,
        "flip": False,
        "styles": 1.0,
        "patch_dropout": 0.4,
        "retraining": 0.5,
    },
    "learn": {
        "method": "duct+",
        "epochs": 15,
        "batch_size": 32,
        "rate": 0.0001,
        "head_rate": 0.002,
    },
    "adapt": {
        "method": "ldaucid+",
        "epochs": 7,
        "batch_size": 64,
        "rate": 3.5e-05,
        "head_rate": 0.0002,
    },
    "duct": {
        "merge": 0.5,
        "similarity": True,
        "head_epochs": 15,
        "head_rate": 0.01,
        "transport": 0.5,
        "entropy": 0.05,
    },
    "ldaucid": {"confidence": 0.9, "alignment": 1.0, "projections": 128},
    "duct_plus": {"merge": 0.85, "later_styles": 0.3},
    "ldaucid_plus": {
        "rate_boost": 2.0,
        "neighbours": 10,
        "balance": 0.6,
        "styles": 0.4,
    },
    "gate": {
        "enabled": True,
        "adapt_risk": 0.01,
        "learn_risk": 0.005,
        "min_images": 32,
    },
    "memory": {
        "replay_per_class": 25,
        "guard_share": 0.15,
        "guard_per_class": 30,
        "held_back_share": 0.1,
        "held_back_images": 200,
        "versions": 10,
    },
    "cycle": {
        "min_images": 64,
        "max_images": 2000,
        "device_share": 2.0,
        "inbox_images": 50000,
        "refusals": 2,
    },
    "publish": {"precision": "fp32", "target": "auto", "first": [], "bundles": 3},
}


def migrate_settings(path: Path, *, only_if_complete: bool = False) -> None:
    """Turn each line that sets a key to its old default into a comment. All other lines stay.

    A file that has every old key is known to be from schema 1, even with no store beside it.
    """
    chosen = Config.read(path).model_dump(exclude_unset=True)  # it names any mistake in the file
    if only_if_complete and not _leaves(chosen).keys() >= _leaves(_DEFAULTS).keys():
        return
    header, lines = "", []
    for line in path.read_text(encoding="utf-8-sig").splitlines(keepends=True):
        header = line if line.lstrip().startswith("[") else header
        lines.append(_commented(header, line) if _sets_a_default(header, line) else line)
    _rewrite(path, "".join(lines))


def drop_retired_settings(path: Path) -> None:
    """Remove the keys of rules that are gone, and the comments that showed their defaults."""
    document = read_toml(path)
    before = document.as_string()
    for name, default in _RETIRED.items():
        section, key = name.split(".")
        table = document.get(section)
        if isinstance(table, dict) and (value := table.pop(key, default)) != default:
            _log.warning("%s = %s is removed from %s: its rule is gone", name, value, path)
    keys = "|".join(name.split(".")[1] for name in _RETIRED)
    if (text := re.sub(rf"(?m)^# ({keys}) = .*\n", "", document.as_string())) != before:
        _rewrite(path, text)


def _rewrite(path: Path, text: str) -> None:
    remove_partial_files(path.resolve().parent)
    write_atomically(path.resolve(), text.encode(), path.stat().st_mode & 0o777)


def _sets_a_default(header: str, line: str) -> bool:
    try:
        values = _leaves(tomlkit.parse(header + line).unwrap())
    except TOMLKitError:  # the header itself, or part of a value that has several lines
        return False
    return bool(values) and all(pair in _leaves(_DEFAULTS).items() for pair in values.items())


def _commented(header: str, line: str) -> str:
    """A comment shows the present default."""
    name, key = header.partition("]")[0].strip(" ["), line.partition("=")[0].strip()
    section = getattr(Config(), name, None)
    if isinstance(section, Section) and getattr(section, key, None) != _DEFAULTS[name].get(key):
        return f"# {default_line(section, key)}\n"
    return f"# {line}"


def _leaves(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in values.items():
        found |= _leaves(value, f"{key}.") if isinstance(value, dict) else {prefix + key: value}
    return found
