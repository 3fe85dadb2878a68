"""The systemd units that keep a device running and syncing."""

from pathlib import Path

from edgecdl_runtime.system import watchdog
from edgecdl_runtime.system.files import sha256
from edgecdl_runtime.system.units import own_command, service, timer

# A line for each frame would wear the flash out. Events are the run's output.
_RUN = f"""Type=notify
WatchdogSec={watchdog.SECONDS}
TimeoutStartSec=3h
Restart=always
RestartSec=10
StandardOutput=null
StandardError=journal

[Install]
WantedBy=multi-user.target"""
_SKIPPING = {None: [], True: ["--skip-unchanged"], False: ["--every-frame"]}
_SYNC = """Type=oneshot
Nice=10
TimeoutStartSec=3h"""


def default_state() -> Path:
    return Path.home() / ".local/state/edgecdl"


def device_units(
    state: Path, backend: str, minutes: int, *, run: bool, skip_unchanged: bool | None = None
) -> dict[str, str]:
    """The timer counts from the boot, since the clock may be wrong. No unit holds the source."""
    options = ("--state", state, "--backend", backend)
    own = (
        ""
        if state.resolve() == default_state().resolve()
        else f"-{sha256(bytes(state.resolve()))[:8]}"
    )
    units = {
        f"edgecdl-sync{own}.service": service(
            "Exchange packs and bundles", own_command("device", "sync", *options), _SYNC
        ),
        f"edgecdl-sync{own}.timer": timer(
            "Exchange packs and bundles regularly",
            f"OnBootSec=2min\nOnUnitInactiveSec={minutes}min\nRandomizedDelaySec=1min",
        ),
    }
    if run:
        command = own_command("device", "run", *options, *_SKIPPING[skip_unchanged])
        units[f"edgecdl-run{own}.service"] = service("Classify the cameras' frames", command, _RUN)
    return units
