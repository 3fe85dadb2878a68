"""Read a folder of class folders, and tell it from one of splits or of domains."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from edgecdl.data.listing.classes import spelling
from edgecdl_runtime.errors import InputError
from edgecdl_runtime.frames.folders import VIDEO_SUFFIXES, is_lost_folder, is_video, visible, walk
from edgecdl_runtime.frames.images import SUFFIXES

_log = logging.getLogger(__name__)
_SPLIT = re.compile(
    r"(?<![a-z])(train(ing|val)?|val(id(ation)?)?|test(ing)?|dev|eval)"
    r"[ _-]?(\d+|set|data|images|imgs)?(?![a-z])",
    re.IGNORECASE,
)
_WAY_OUT = "or, if those are classes, list their images in a CSV file"


def read_folders(root: Path, known: Sequence[str]) -> Iterator[tuple[Path, list[Path]]]:
    """Yield each class folder that has images, at any depth, with those images."""
    _refuse_strays(root)
    folders, names = _folders(root), set(map(spelling, known))
    new = [folder for folder in folders if spelling(folder.name) not in names]
    _refuse_splits(root, folders, new)
    doubted = {f: _folders(f) for f in folders if f in new or _is_nested_split(f)}
    for folder, children in doubted.items():
        _refuse_parent(folder, children, names)
    layouts = {tuple(child.name for child in doubted[folder]) for folder in new}
    if len(new) > 1 and len(layouts) == 1 and len(inner := layouts.pop()) > 1:
        message = "each folder of %s holds %s; if those are the classes, name a folder further down"
        _log.warning(message, root, ", ".join(inner[:5]))
    for folder in folders:
        if images := _images(folder):
            yield folder, images


def _images(folder: Path) -> list[Path]:
    files = list(walk(folder, SUFFIXES | VIDEO_SUFFIXES, frozenset({folder.parent.resolve()})))
    if videos := sum(map(is_video, files)):
        _log.warning("videos passed over in %s: %d; only images can have labels", folder, videos)
    if not files and (others := [p for p in visible(folder) if p.is_file() and p.suffix != ".db"]):
        _log.warning("skipped %s: it has no images, only files like %s", folder, others[0].name)
    return [file for file in files if not is_video(file)]


def _refuse_strays(root: Path) -> None:
    for path in visible(root):
        if is_lost_folder(path):
            raise InputError(f"{path} is a link that leads nowhere; mount its disk, or remove it")
        if path.suffix.lower() in SUFFIXES and path.is_file():
            raise InputError(
                f"{path} is in no class folder; arrange labelled images as {root}/<class>/<image>, "
                "or list them in a CSV file"
            )


def _refuse_splits(root: Path, folders: list[Path], new: list[Path]) -> None:
    """Splits differ only in a split's word, or hold folders: one flat "train" is the vehicle."""
    named = {folder: found for folder in folders if (found := _SPLIT.search(folder.name))}
    words = defaultdict(set)
    for folder, found in named.items():
        words[_SPLIT.sub("*", folder.name)].add(found[1].lower())
    paired = {rest for rest, own in words.items() if len(own) > 1 and own != {"dev", "eval"}}
    splits = [f for f in named if _SPLIT.sub("*", f.name) in paired or _is_nested_split(f)]
    if set(splits) & set(new):
        raise InputError(
            f"{root} holds splits ({', '.join(split.name for split in splits)}), not classes; "
            f"name one of them, such as {splits[0]}, {_WAY_OUT}"
        )


def _refuse_parent(folder: Path, children: list[Path], known: set[str]) -> None:
    """Refuse a folder that is no class, but holds splits or known classes."""
    for inner in children:
        if _is_nested_split(inner):
            raise InputError(f"{folder} holds splits, so it is no class; name one, such as {inner}")
        if spelling(inner.name) in known:
            raise InputError(
                f"{folder} holds the class folder {inner.name}, so it is no class itself; name the "
                f"folder that holds the class folders {_WAY_OUT}"
            )


def _is_nested_split(folder: Path) -> bool:
    return bool(_SPLIT.fullmatch(folder.name) and _folders(folder))


def _folders(folder: Path) -> list[Path]:
    return [child for child in visible(folder) if child.is_dir()]
