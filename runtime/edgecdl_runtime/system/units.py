"""Write systemd units. Whatever a path or a name holds, it stays text."""

import getpass
import sys
from collections.abc import Mapping
from pathlib import Path

from edgecdl_runtime.errors import InputError
from edgecdl_runtime.system.files import write_atomically

_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "%": "%%", "\n": "\\n", "\r": "\\r"})


def own_command(*arguments: object) -> list[str]:
    """Return an `edgecdl` command that needs no PATH and no activated environment."""
    return [sys.executable, "-m", "edgecdl", *map(str, arguments)]


def service(description: str, command: list[str], settings: str) -> str:
    """It runs as the present user, who owns the state.

    `PrivateDevices` would hide the GPU. So can `NoNewPrivileges`: after a boot, the first program
    to use CUDA loads its kernel module, through the setuid `nvidia-modprobe`.
    """
    program, *arguments = (f'"{word.translate(_ESCAPES)}"' for word in command)
    return f"""[Unit]
Description={description}
Wants=network-online.target
After=network-online.target remote-fs.target
StartLimitIntervalSec=0

[Service]
ExecStart={program} {" ".join(arguments).replace("$", "$$")}
User={getpass.getuser()}
ProtectSystem=full
{settings}
"""


def timer(description: str, settings: str) -> str:
    return f"""[Unit]
Description={description}

[Timer]
{settings}

[Install]
WantedBy=timers.target
"""


def write_units(folder: Path, units: Mapping[str, str]) -> list[Path]:
    try:
        encoded = {folder.absolute() / name: text.encode() for name, text in units.items()}
    except UnicodeEncodeError:
        raise InputError("systemd takes only paths that are UTF-8; rename the folder") from None
    for path, data in encoded.items():
        write_atomically(path, data)
    return list(encoded)
