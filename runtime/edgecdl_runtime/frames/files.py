"""The frames of a file: an image, an animation or a video."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from edgecdl_runtime.errors import ImageError, MissingExtraError
from edgecdl_runtime.frames.folders import is_video
from edgecdl_runtime.frames.images import Picture, animation_frames, is_animation
from edgecdl_runtime.frames.video import video_frames


@dataclass(frozen=True)
class Frame:
    path: str  # with no password
    number: int | None  # from 0, in a video or a stream; a gap shows frames that were skipped
    picture: Picture | ImageError
    seconds: float = 1.0  # since the frame before; a still image counts as one


def has_frames(file: Path) -> bool:
    return is_video(file) or is_animation(file)


def timed_frames(file: Path) -> Iterator[tuple[Picture, float]]:
    """Yield each frame of a file that `has_frames`, and the seconds that it lasts."""
    return video_frames(file) if is_video(file) else animation_frames(file)


def frames_of(file: Path) -> Iterator[Frame]:
    if not has_frames(file):
        yield Frame(str(file), None, file)
        return
    try:
        yield from (Frame(str(file), n, *timed) for n, timed in enumerate(timed_frames(file)))
    except (ImageError, MissingExtraError) as error:
        yield Frame(str(file), None, ImageError(str(error)))
