"""A script: write a V4L2 camera's frames as YUV4MPEG. It imports nothing of edgecdl, to stay small.

Its arguments are the device, the file descriptor to write to, and FFmpeg's options as KEY=VALUE.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Any

import av

_LIMITED = 1  # FFmpeg's number for the range of levels that YUV4MPEG is read with


def relay(camera: Any, output: IO[bytes]) -> None:
    for number, frame in enumerate(_decoded(camera)):
        width, height = frame.width // 2 * 2, frame.height // 2 * 2
        if number == 0:
            output.write(f"YUV4MPEG2 W{width} H{height} F30:1 Ip C420jpeg\n".encode())
        planar = frame.reformat(
            width,
            height,
            "yuv420p",
            dst_colorspace="ITU601",
            src_color_range=frame.color_range,
            dst_color_range=_LIMITED,
        )
        output.writelines([b"FRAME\n", planar.to_ndarray().tobytes()])
        output.flush()


def _decoded(camera: Any) -> Iterator[Any]:
    for packet in camera.demux(video=0):
        with suppress(av.FFmpegError):  # USB cameras send a broken frame now and then
            yield from packet.decode()


def main(device: str, descriptor: str, *settings: str) -> None:
    options = dict(setting.split("=", 1) for setting in settings)
    try:
        with av.open(device, format="v4l2", options=options) as camera:
            relay(camera, os.fdopen(int(descriptor), "wb"))
    except (av.FFmpegError, OSError) as error:
        sys.exit(f"ERROR: {error.strerror}")


if __name__ == "__main__":
    main(*sys.argv[1:])
