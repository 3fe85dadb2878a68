"""Find the images and videos under a path."""

from collections.abc import Iterator, Set
from pathlib import Path

from edgecdl_runtime.errors import InputError
from edgecdl_runtime.frames.images import SUFFIXES

VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".ts", ".mts", ".wmv"}
    | {".3gp", ".3g2", ".qt", ".f4v", ".flv", ".ogv", ".m2ts", ".m2v", ".vob", ".asf", ".mxf"}
    | {".nut", ".ivf", ".dv", ".dav", ".y4m", ".divx"}
    | {".h264", ".264", ".avc", ".h265", ".265", ".hevc", ".obu", ".mjpeg", ".mjpg"}
)
_SYSTEM_FOLDERS = frozenset(
    {"__macosx", "lost+found", "system volume information", "@eadir"}
    | {"$recycle.bin", "#recycle", "@recycle"}
)


def find_images(path: Path, also: Set[str] = frozenset()) -> list[Path]:
    """Return the file `path` itself, or the images at any depth of that folder, in name order.

    Files with the suffixes in `also` are found too.
    """
    if not path.exists():
        raise InputError(f"{path} does not exist; name a local file or folder")
    found = list(walk(path, SUFFIXES | also)) if path.is_dir() else [path]
    if not found:
        raise InputError(f"{path} holds no images; expected files such as .jpg, .png or .tif")
    return found


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def is_lost_folder(entry: Path) -> bool:
    """Whether it is a link that leads nowhere, as to an unplugged disk, and not to a stray file."""
    return not entry.suffix[1:].isalpha() and not entry.exists()


def visible(folder: Path) -> list[Path]:
    """Return the folder's entries, less those that systems and archivers hide there."""
    return sorted(
        entry
        for entry in folder.iterdir()
        if not entry.name.startswith(".") and entry.name.lower() not in _SYSTEM_FOLDERS
    )


def walk(
    folder: Path, suffixes: frozenset[str] = SUFFIXES, parents: frozenset[Path] = frozenset()
) -> Iterator[Path]:
    """Yield the files under `folder`, following symbolic links but not round a loop.

    A lost folder is yielded too, so that it is reported as unreadable.
    """
    real = folder.resolve()
    if real in parents:
        return
    for entry in visible(folder):
        if entry.is_dir():
            yield from walk(entry, suffixes, parents | {real})
        elif entry.suffix.lower() in suffixes or is_lost_folder(entry):
            yield entry
