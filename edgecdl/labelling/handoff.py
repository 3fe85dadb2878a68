"""The folder that a labeller gets, and the two forms in which answers come back.

An image's name carries its export's name and its number. The library keeps the pixels, and which
images were drawn at random, so an answer needs only that name and a class.
"""

import io
import json
import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, unquote
from xml.sax.saxutils import quoteattr

from PIL import Image
from pydantic import BaseModel, TypeAdapter, ValidationError

from edgecdl.data.listing import Classes
from edgecdl_runtime.errors import InputError
from edgecdl_runtime.frames.folders import find_images
from edgecdl_runtime.system.files import read_file

_log = logging.getLogger(__name__)
_NAME = re.compile(r"predicted-([0-9a-f]{8})-(\d{4})")
_UNSAFE = re.compile(r'^[._$@#]|[%+/\\:*?"<>|]|\.$')  # in a folder's name, on any system
_MAX_ANSWER_BYTES = 2**27
_README = """The folders hold the model's PREDICTIONS. Nobody has checked them.

With a file manager: look at every image, and move the wrong ones to the right class's folder.
Make a folder for a new class. Delete an image that has no class. Keep the files' names. Then run:

    edgecdl label import THIS_FOLDER

With Label Studio: start it with LABEL_STUDIO_LOCAL_FILES_SERVING_ENABLED=true, and with
LABEL_STUDIO_LOCAL_FILES_DOCUMENT_ROOT set to the folder above this one. Make a project with the
interface in label-studio.xml, add this folder as its local storage without syncing it, and import
tasks.json. When you are done, export as JSON and run:

    edgecdl label import EXPORT.json
"""


@dataclass(frozen=True)
class Task:
    file: bytes  # as the library keeps it
    predicted: str
    confidence: float


@dataclass(frozen=True)
class Answer:
    export: str
    number: int
    label: str


def write_tasks(
    folder: Path,
    name: str,
    export: str,
    tasks: Sequence[Task],
    classes: Sequence[str],
    version: int,
) -> None:
    """Fill `folder`, which will be called `name`."""
    for label in classes:
        (folder / _folder_name(label)).mkdir(exist_ok=True)
    listed = []
    for number, task in enumerate(tasks):
        path = f"{_folder_name(task.predicted)}/predicted-{export}-{number:04}.png"
        with Image.open(io.BytesIO(task.file)) as image:
            image.convert("RGB").save(folder / path)
        result = {"from_name": "label", "to_name": "image", "type": "choices"}
        prediction = {
            "model_version": f"edgecdl version {version}",
            "score": task.confidence,
            "result": [{**result, "value": {"choices": [task.predicted]}}],
        }
        link = f"/data/local-files/?d={quote(f'{name}/{path}')}"
        listed.append({"data": {"image": link}, "predictions": [prediction]})
    choices = "".join(f"    <Choice value={quoteattr(label)}/>\n" for label in classes)
    interface = (
        '<View>\n  <Image name="image" value="$image" width="448px"/>\n'
        f'  <Choices name="label" toName="image" choice="single">\n{choices}  </Choices>\n</View>\n'
    )
    files = {"tasks.json": json.dumps(listed, indent=1), "label-studio.xml": interface}
    for file, text in (files | {"README.txt": _README}).items():
        (folder / file).write_text(text, encoding="utf-8")


def read_answers(path: Path) -> list[Answer]:
    """Return one answer for each image, in order. Those that were given two classes are refused."""
    classes = Classes([])
    answers: dict[tuple[str, int], Answer] = {}
    for where, label in _of_folders(path) if path.is_dir() else _of_label_studio(path):
        if not (names := _NAME.findall(where)):
            raise InputError(
                f"{where} is not named as `edgecdl label export` names its images; give other "
                "labelled images to `edgecdl learn`"
            )
        answer = Answer(names[-1][0], int(names[-1][1]), classes.match(label, where))
        if (other := answers.setdefault((answer.export, answer.number), answer)) != answer:
            raise InputError(f"{where} is both {other.label!r} and {answer.label!r}; keep one")
    if not answers:
        raise InputError(
            f"{path} holds no labels; the model's predictions do not count, so submit the tasks in "
            "Label Studio and export them as JSON"
        )
    if len({export for export, _ in answers}) > 1:
        raise InputError(f"{path} mixes images of several exports; import them one at a time")
    return sorted(answers.values(), key=lambda answer: answer.number)


def _folder_name(label: str) -> str:
    return _UNSAFE.sub(lambda found: f"%{ord(found[0]):02X}", label)


def _of_folders(root: Path) -> Iterator[tuple[str, str]]:
    for file in find_images(root):
        if len(parts := file.relative_to(root).parts) != 2:
            raise InputError(
                f"{file} is not directly in a class's folder; move it to one, or name the folder "
                "that holds the class folders"
            )
        yield str(file), unquote(parts[0])


class _Value(BaseModel):
    choices: list[str] = []


class _Result(BaseModel):
    value: _Value = _Value()


class _Annotation(BaseModel):
    was_cancelled: bool = False
    result: list[_Result] = []


class _Data(BaseModel):
    image: str


class _Exported(BaseModel):
    """A task, in Label Studio's JSON or JSON-MIN. Its `predictions` are never read."""

    data: _Data | None = None
    annotations: list[_Annotation] = []
    image: str = ""
    label: str | None = None


def _of_label_studio(path: Path) -> Iterator[tuple[str, str]]:
    data = read_file(path, "a folder, or Label Studio's JSON export", _MAX_ANSWER_BYTES)
    try:
        tasks = TypeAdapter(list[_Exported]).validate_python(json.loads(data))
    except (ValidationError, ValueError, RecursionError):
        raise InputError(f"{path} is not Label Studio's export; export its tasks as JSON") from None
    open_tasks = 0
    for task in tasks:
        results = [
            part for made in task.annotations if not made.was_cancelled for part in made.result
        ]
        labels = [label for part in results for label in part.value.choices]
        labels += [task.label] if task.label else []
        open_tasks += not labels
        yield from ((task.data.image if task.data else task.image, label) for label in labels)
    if 0 < open_tasks < len(tasks):
        _log.warning("%d tasks were skipped or have no label yet", open_tasks)
