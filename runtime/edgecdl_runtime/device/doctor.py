"""Find what is wrong with a device's machine, and say how to mend it."""

import platform
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import distributions
from pathlib import Path

from edgecdl_runtime.backends.cuda import describe_gpu
from edgecdl_runtime.backends.loading import BackendName
from edgecdl_runtime.device.identity import IDENTITY
from edgecdl_runtime.device.run import Device
from edgecdl_runtime.device.settings import MIB
from edgecdl_runtime.device.sync import LOCK, read_index
from edgecdl_runtime.errors import BackendError, BusyError, EdgecdlError, InputError, first_line
from edgecdl_runtime.exchange import PACKS
from edgecdl_runtime.frames.capture import GSTREAMER
from edgecdl_runtime.frames.sources import check_source, is_live
from edgecdl_runtime.system.files import sole_writer, write_atomically
from edgecdl_runtime.system.urls import PIPELINE

_OLDEST = {"onnxruntime": (1, 17), "onnxruntime-gpu": (1, 21), "tensorrt": (10, 3)}
_PACKAGES = ("edgecdl", "numpy", "pillow", *_OLDEST, "openvino", "polygraphy", "av", "paho-mqtt")


@dataclass(frozen=True)
class Finding:
    check: str
    ok: bool
    detail: str  # if it is not, the cause and the remedy


def examine(state: Path, backend: BackendName) -> list[Finding]:
    """Each check returns what it found, or raises what is wrong."""
    findings = [_find("versions", lambda: judge_versions(_installed()))]
    try:
        device = Device(state, backend)
    except (EdgecdlError, OSError) as error:
        return [*findings, Finding("state", False, first_line(error))]
    checks = {
        "state": lambda: _state(device),
        "cameras": lambda: _cameras(device),
        "backend": lambda: _backend(device, backend),
        "disk": lambda: _disk(device),
        "buffer": lambda: _buffer(device),
        "exchange": lambda: _exchange(device),
    }
    return findings + [_find(name, check) for name, check in checks.items()]


def judge_versions(installed: dict[str, str]) -> str:
    if {"onnxruntime", "onnxruntime-gpu"} <= set(installed):
        raise InputError(
            "onnxruntime and onnxruntime-gpu overwrite each other; uninstall both, then install one"
        )
    for name in _OLDEST.keys() & installed.keys():
        if tuple(map(int, installed[name].split(".")[:2])) < _OLDEST[name]:
            oldest = "{}.{}".format(*_OLDEST[name])
            remedy = "JetPack to 6.1" if name == "tensorrt" else "it"
            raise InputError(f"{name} {installed[name]} is older than {oldest}; upgrade {remedy}")
    listed = (f"{name} {installed[name]}" for name in _PACKAGES if name in installed)
    return ", ".join([f"Python {platform.python_version()}", *listed])


def _find(name: str, check: Callable[[], str]) -> Finding:
    try:
        return Finding(name, True, check())
    except (EdgecdlError, OSError) as error:
        return Finding(name, False, first_line(error))


def _installed() -> dict[str, str]:
    """The first on the path is the one in use: a Jetson's venv also sees the system's."""
    return {str(found.name).lower(): found.version for found in reversed(list(distributions()))}


def _state(device: Device) -> str:
    if (key := device.state / IDENTITY).stat().st_mode & 0o077:
        raise InputError(f"others can read this device's key; run chmod 600 on {key}")
    return f"{device.enrolment.device}, in {device.state}"


def _cameras(device: Device) -> str:
    cameras, installed = device.settings.all_cameras(), _installed()
    if device.settings.mqtt and "paho-mqtt" not in installed:
        raise InputError("it has a broker, but paho-mqtt is missing; install the `camera` extra")
    for name, camera in cameras.items():
        try:
            check_source(camera.source)
        except InputError as error:
            raise InputError(f"{name}: {error}") from None
        if is_live(camera.source) and "av" not in installed:
            raise InputError(f"{name} is live, but PyAV is missing; install the `camera` extra")
        if camera.source.startswith(PIPELINE) and not shutil.which(GSTREAMER):
            raise InputError(f"{name} is a pipeline; install gstreamer1.0-tools")
    if problems := [text for own in device.status().cameras.values() for text in own.problems]:
        raise InputError(f"{'; '.join(problems)}; check the camera, and its URL")
    return ", ".join(cameras) or "none is configured"


def _backend(device: Device, asked: BackendName) -> str:
    classifier = device.classifier
    found = f"{classifier.backend.name}: {classifier.backend_reason}"
    try:
        gpu = describe_gpu()
    except BackendError:
        return found
    if asked == "auto" and classifier.backend.name in ("cpu", "openvino"):
        raise BackendError(f"there is a GPU ({gpu}), but the model runs on {found}")
    return found


def _disk(device: Device) -> str:
    """An update needs room for a bundle and its engine, and the buffer may still grow."""
    probe = device.state / ".probe"
    write_atomically(probe, b"")
    probe.unlink()
    largest = max((path.stat().st_size for path in device.state.glob("bundles/*")), default=0)
    free = shutil.disk_usage(device.state).free // MIB
    needed = round(device.settings.max_mib + 3 * largest / MIB)
    if free < needed:
        raise InputError(
            f"{free} MiB are free, where the buffer and an update may need {needed}; free some "
            "space, or lower `edgecdl device configure --max-mib`"
        )
    return f"{free:,} MiB free"


def _buffer(device: Device) -> str:
    status = device.status()
    if problems := [text for text in status.problems if not text.startswith("camera ")]:
        raise InputError("; ".join(problems))
    return f"{status.buffer_samples} samples; {status.waiting_packs} packs await a receipt"


def _exchange(device: Device) -> str:
    try:
        exchange = device.exchange()
        offer = read_index(exchange, device.enrolment).index.newest(device.enrolment.device)
        with suppress(BusyError), sole_writer(device.state, LOCK):  # or a sync is writing now
            exchange.write(probe := f"{PACKS}/{device.enrolment.device}/.probe", b"")
            exchange.remove(probe)
    except EdgecdlError as error:
        raise InputError(
            f"{error} (`edgecdl device configure --exchange` sets it; a device whose packs are "
            "carried by hand needs none)"
        ) from None
    return f"{exchange.name} offers {f'release {offer.release}' if offer else 'no release yet'}"
