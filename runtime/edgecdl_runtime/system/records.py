"""The base of everything stored as JSON: frozen, typed, and refusing unknown keys."""

import base64
import io
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    ValidationError,
    field_validator,
)

from edgecdl_runtime.errors import FormatError
from edgecdl_runtime.system.files import numbers_in, write_atomically

_R = TypeVar("_R", bound="Record")


def _encode(array: NDArray[Any]) -> str:
    file = io.BytesIO()
    np.save(file, array, allow_pickle=False)
    return base64.b64encode(file.getvalue()).decode()


def _decode(value: object) -> NDArray[Any]:
    if isinstance(value, str):
        file = io.BytesIO(base64.b64decode(value))
        try:
            value = np.lib.format.read_array(file, allow_pickle=False)
        except Exception as error:  # a bad header raises anything, even MemoryError
            raise ValueError("an array is malformed") from error
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "iuf":
        raise ValueError("expected an array of numbers")
    if not np.isfinite(value).all():
        raise ValueError("an array has values that are not finite")
    return value


Array = Annotated[NDArray[Any], PlainValidator(_decode), PlainSerializer(_encode, when_used="json")]
"""A NumPy array; in JSON, the base64 of its `.npy` form."""

Key = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
"""A 32-byte key or hash, in hexadecimal."""


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, populate_by_name=True)
    REMEDY: ClassVar[str] = "get an unedited copy"  # for one that cannot be read

    def to_json(self) -> bytes:
        return self.model_dump_json(indent=1, by_alias=True).encode()

    @classmethod
    def read(cls: type[_R], path: Path) -> _R:
        return cls.from_json(path.read_bytes(), path)

    @classmethod
    def from_json(cls: type[_R], data: str | bytes, origin: object) -> _R:
        """Parse `data`; errors name `origin`."""
        try:
            return cls.model_validate_json(data)
        except ValidationError as error:
            # A newer schema explains every other complaint, so it comes first.
            problem = min(error.errors(), key=lambda problem: problem["loc"] != ("schema",))
            where = "".join(f"{part}: " for part in problem["loc"])
            cause = problem["msg"].removeprefix("Value error, ")
            remedy = "" if where == "schema: " else f"; {cls.REMEDY}"
            raise FormatError(f"{origin} cannot be read ({where}{cause}){remedy}") from None


def schema(number: int) -> Any:
    """Declare the schema that a format is written in."""
    return Field(default=number, alias="schema")


class Stored(Record):
    """The top level of a stored format. One that changes raises its own `schema_number`."""

    schema_number: int = schema(1)

    @field_validator("schema_number")
    @classmethod
    def _is_known(cls, number: int) -> int:
        if number > (newest := cls.model_fields["schema_number"].default):
            raise ValueError(f"{number} is newer than {newest}; upgrade edgecdl")
        return number


@dataclass(frozen=True)
class Series(Generic[_R]):
    """A folder of `N.json` records of one kind."""

    folder: Path
    kind: type[_R]

    def numbers(self) -> list[int]:
        return numbers_in(self.folder, ".json")

    def next_number(self) -> int:
        return max(self.numbers(), default=0) + 1

    def get(self, number: int) -> _R | None:
        path = self.folder / f"{number}.json"
        return self.kind.read(path) if path.is_file() else None

    def items(self) -> dict[int, _R]:
        return {n: self.kind.read(self.folder / f"{n}.json") for n in self.numbers()}

    def put(self, number: int, record: _R) -> None:
        write_atomically(self.folder / f"{number}.json", record.to_json())
