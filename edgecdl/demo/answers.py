"""Answer a label export with a data set's own labels, as a person would with a file manager."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from edgecdl.data.listing import Entry
from edgecdl_runtime.frames.folders import find_images
from edgecdl_runtime.frames.images import prepare, shrink

_SIDE = 32  # pixels, at which an exported picture is matched with its original


def answer(folder: Path, entries: Sequence[Entry]) -> None:
    """Move each image of `folder` to the class of the entry that it shows."""
    originals = np.stack([_small(entry.path) for entry in entries])
    for file in find_images(folder):
        label = entries[np.abs(originals - _small(file)).sum(1).argmin()].label
        (folder / label).mkdir(exist_ok=True)
        file.rename(folder / label / file.name)


def _small(path: Path) -> np.ndarray:
    return prepare(shrink(path, _SIDE), _SIDE).astype(np.int16).ravel()
