"""Schema 1 wrote every default into `edgecdl.toml`, where it would hold off any better one."""

from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.items import Table

from edgecdl.config import Config, Section, default_line
from edgecdl_runtime.system.files import remove_partial_files, write_atomically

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
        "witness": 0.4,
        "balance": 0.6,
        "styles": 0.4,
        "replay_styles": 0.3,
    },
    "gate": {
        "enabled": True,
        "adapt_risk": 0.01,
        "learn_risk": 0.005,
        "min_images": 32,
        "min_breadth": 0.6,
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
    """Turn each value that equals its old default into a comment. The user's own lines stay.

    A file that has every old key is known to be from schema 1, even with no store beside it.
    """
    chosen = Config.read(path).model_dump(exclude_unset=True)  # it names any mistake in the file
    if only_if_complete and not _has_all(chosen, _DEFAULTS):
        return
    document = tomlkit.parse(path.read_text(encoding="utf-8-sig"))
    _drop_defaults(document, _DEFAULTS, Config())
    remove_partial_files(path.resolve().parent)
    write_atomically(path.resolve(), document.as_string().encode(), path.stat().st_mode & 0o777)


def _has_all(values: dict[str, Any], defaults: dict[str, Any]) -> bool:
    return all(
        key in values and (not isinstance(default, dict) or _has_all(values[key], default))
        for key, default in defaults.items()
    )


def _drop_defaults(table: Any, defaults: dict[str, Any], section: Section) -> None:
    for key in [key for key in defaults if key in table]:
        if isinstance(defaults[key], dict):
            _drop_defaults(table[key], defaults[key], getattr(section, key))
        elif table[key] == defaults[key]:
            del table[key]
            if isinstance(table, Table) and not table.is_super_table():
                table.add(tomlkit.comment(default_line(section, key)))
