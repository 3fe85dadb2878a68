"""A large frozen model that helps to label images on the host. It is never exported."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path

import timm
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from edgecdl.config import DEFAULT_TEACHER, NO_TEACHER, TEACHER_SUFFIX
from edgecdl.model.backbone import Weights, fetch, resize_input
from edgecdl.model.names import NameEncoder
from edgecdl.model.spec import DEFAULT_IMAGE_SIZE, Backbone
from edgecdl.model.student import Model
from edgecdl_runtime.errors import InputError, first_line

_log = logging.getLogger(__name__)
_SIGLIP = Backbone(
    name="vit_base_patch16_siglip_224", image_size=224, mean=(0.5,) * 3, std=(0.5,) * 3, width=768
)
_SIGLIP_SIZES = (160, 224)  # it reads small pictures as well at 160 px, in half the time
_WEIGHTS, _TOKENIZER = "open_clip_model.safetensors", "tokenizer.json"


class Teacher(Model):
    """It takes images of `size` pixels. One with `read_names` can also embed class names."""

    def __init__(
        self,
        name: str,
        backbone: Backbone,
        weights: Weights,
        size: int,
        read_names: Callable[[Sequence[str]], Tensor] | None = None,
    ) -> None:
        super().__init__(backbone, weights)
        self.name, self.read_names = name, read_names
        self.size = resize_input(backbone, self.backbone, size)
        self.identity = f"{self.digest()} {self.size}"


def load_teacher(choice: str, folder: Path, image_size: int) -> Teacher:
    """Load the default, a file of it or a timm model. A file's path starts from `folder`."""
    if choice == DEFAULT_TEACHER:
        _download(_TOKENIZER)
        return _siglip(choice, _download(_WEIGHTS), image_size)
    if choice.endswith(TEACHER_SUFFIX):
        return _siglip(Path(choice).name, folder / choice, image_size)
    if not timm.is_model(choice):
        raise InputError(
            f"there is no teacher {choice!r}; use {DEFAULT_TEACHER}, its {TEACHER_SUFFIX} file, a "
            f"name from timm.list_pretrained(), or {NO_TEACHER}"
        )
    known = timm.models.get_pretrained_cfg(choice)
    size = min(known.input_size[-1], DEFAULT_IMAGE_SIZE) if known else DEFAULT_IMAGE_SIZE
    return Teacher(choice, *fetch(choice, size), size)


def teacher_or_stand_in(
    choice: str, folder: Path, student: Backbone, pretrained: Weights
) -> Teacher:
    """With no teacher, the student's pretrained backbone stands in: it shares no round's errors.

    It sees small images enlarged, since its features are better near the size it was trained at.
    """
    if choice != NO_TEACHER:
        try:
            return load_teacher(choice, folder, student.image_size)
        except InputError as error:
            _log.warning("going on with no teacher: %s", error)
    size = max(student.image_size, min(2 * student.image_size, DEFAULT_IMAGE_SIZE))
    return Teacher(NO_TEACHER, student, pretrained, size)


def _download(name: str) -> Path:
    """The network is used only for a file that is not in the hub's cache."""
    if isinstance(cached := try_to_load_from_cache(DEFAULT_TEACHER, name), str):
        return Path(cached)
    _log.info("Downloading %s of the teacher, %s", name, DEFAULT_TEACHER)
    try:
        return Path(hf_hub_download(DEFAULT_TEACHER, name))
    except Exception as error:  # noqa: BLE001 - the hub and its HTTP client raise their own
        raise InputError(
            f"cannot download {DEFAULT_TEACHER} ({first_line(error)}); check the network, or set "
            "teacher.model to a copy of its file"
        ) from None


def _siglip(name: str, file: Path, image_size: int) -> Teacher:
    """Read OpenCLIP's file, which has both towers, or timm's, which has the one for images."""
    least, most = _SIGLIP_SIZES
    size, tokenizer = most if image_size > least else least, file.with_name(_TOKENIZER)
    try:
        tensors = load_file(file)
        images, text = _under("visual.trunk.", tensors) or tensors, _under("text.", tensors)
        names = NameEncoder(text, tokenizer) if text and tokenizer.is_file() else None
        return Teacher(name, _SIGLIP, images, size, names)
    except OSError as error:
        raise InputError(f"the teacher's file {file} cannot be read ({error})") from None
    except (SafetensorError, RuntimeError, KeyError):
        raise InputError(
            f"{file} does not hold SigLIP B/16; use {_WEIGHTS} from {DEFAULT_TEACHER}"
        ) from None


def _under(prefix: str, tensors: Weights) -> Weights:
    return {key.removeprefix(prefix): tensors[key] for key in tensors if key.startswith(prefix)}
