"""The systemd units that keep a device running and syncing."""

from pathlib import Path

from edgecdl_runtime.system.units import own_command, service, timer

# A line for each frame would wear the flash out, so predictions go nowhere until they are wanted.
_RUN = """Restart=always
RestartSec=10
StandardOutput=null
StandardError=journal

[Install]
WantedBy=multi-user.target"""
_SYNC = """Type=oneshot
Nice=10
TimeoutStartSec=3h"""


def device_units(state: Path, backend: str, minutes: int, *, run: bool) -> dict[str, str]:
    """The timer counts from the boot, since the clock may be wrong. No unit holds the source."""
    options = ("--state", state, "--backend", backend)
    units = {
        "edgecdl-sync.service": service(
            "Exchange packs and bundles", own_command("device", "sync", *options), _SYNC
        ),
        "edgecdl-sync.timer": timer(
            "Exchange packs and bundles regularly",
            f"OnBootSec=2min\nOnUnitInactiveSec={minutes}min\nRandomizedDelaySec=1min",
        ),
    }
    if run:
        command = own_command("device", "run", *options)
        units["edgecdl-run.service"] = service("Classify the camera's frames", command, _RUN)
    return units
