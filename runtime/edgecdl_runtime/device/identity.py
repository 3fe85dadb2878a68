"""Who a device is: its enrolment, which `device init` copies to `device.json`."""

from pathlib import Path

from edgecdl_runtime.errors import InputError
from edgecdl_runtime.formats.enrolment import Enrolment
from edgecdl_runtime.system.files import OWNER_ONLY, read_file, write_atomically

IDENTITY = "device.json"
_MAX_ENROLMENT_BYTES = 2**16


def create_identity(state: Path, enrolment_file: Path) -> None:
    data = read_file(enrolment_file, "a file from `edgecdl enroll`", _MAX_ENROLMENT_BYTES)
    text = data.decode("utf-8-sig", "replace")
    enrolment = Enrolment.from_json(text, f"the enrolment file {enrolment_file}")
    if (state / IDENTITY).exists():
        known = read_identity(state)
        if known.secret_key == enrolment.secret_key:  # the project's key may have been replaced
            enrolment = enrolment.model_copy(update={"project_key": known.project_key})
        if (known.device, known.project_key) != (enrolment.device, enrolment.project_key):
            raise InputError(
                f"{state} already belongs to the device {known.device}, or to another project; "
                "choose another folder with --state"
            )
    state.mkdir(mode=0o700, parents=True, exist_ok=True)
    write_atomically(state / IDENTITY, enrolment.to_json(), OWNER_ONLY)


def read_identity(state: Path) -> Enrolment:
    if not (state / IDENTITY).is_file():
        raise InputError(
            f"{state} is not a device's state folder; run `edgecdl device init`, "
            "or name the folder with --state"
        )
    return Enrolment.read(state / IDENTITY)


def trust(state: Path, project_key: str | None) -> None:
    """Adopt the signer of a verified file. Any key that it has replaced is refused from now on."""
    known = read_identity(state)
    if project_key and project_key != known.project_key:
        renewed = known.model_copy(update={"project_key": project_key})
        write_atomically(state / IDENTITY, renewed.to_json(), OWNER_ONLY)
