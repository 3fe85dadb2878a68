"""Frames for timing, made of real photos: enlarged ones would be smooth, and decode too quickly."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import count, product
from pathlib import Path

import av
import numpy as np
from PIL import Image

from edgecdl_runtime.frames.images import Pixels

RATE = 25  # frames a second
_TILE, _PAN = 216, 3  # pixels; a panning camera moves so far in each frame


def mosaic(photos: Sequence[Path], size: tuple[int, int], number: int) -> Pixels:
    frame, places = Image.new("RGB", size), product(*(range(0, side, _TILE) for side in size))
    for index, place in zip(count(45 * number), places):
        with Image.open(photos[7 * index % len(photos)]) as tile:
            frame.paste(tile.resize((_TILE, _TILE)), place)
    return np.array(frame)


def panning(scene: Pixels, frames: int) -> Iterator[Pixels]:
    """Every frame differs, so none can be passed over."""
    return (np.roll(scene, _PAN * number, 1) for number in range(frames))


def write_video(path: Path, frames: Iterable[Pixels], times: int = 1) -> Path:
    """Write H.264 with a key frame every two seconds, as a camera does; repeat it so many times."""
    with av.open(path, "w") as output:
        stream, packets = None, []
        for pixels in frames:
            options = {"preset": "veryfast", "g": str(2 * RATE), "bf": "0"}
            size = {"width": pixels.shape[1], "height": len(pixels)}
            stream = stream or output.add_stream("libx264", RATE, options, **size)
            packets += stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24"))
        packets += stream.encode()
        for number, packet in enumerate(times * packets):
            copy = av.Packet(bytes(packet))
            copy.stream, copy.time_base, copy.is_keyframe = (
                stream,
                packet.time_base,
                packet.is_keyframe,
            )
            copy.pts = copy.dts = number
            output.mux(copy)
    return path


def grid(size: tuple[int, int], columns: int = 8, rows: int = 7) -> list[tuple[int, int, int, int]]:
    width, height = size[0] // columns, size[1] // rows
    corners = product(range(0, columns * width, width), range(0, rows * height, height))
    return [(left, top, left + width, top + height) for left, top in corners]
