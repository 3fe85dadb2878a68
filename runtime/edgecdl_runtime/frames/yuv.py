"""A decoded video frame, which becomes RGB only at the size at which it is needed."""

from typing import Any

import numpy as np

from edgecdl_runtime.errors import ImageError, MissingExtraError
from edgecdl_runtime.frames.arrays import Pixels

_UNSPECIFIED = 2  # FFmpeg's number for a transfer function or primaries that are not known


def load_av() -> Any:
    try:
        import av
        import av.sidedata.sidedata
    except ModuleNotFoundError:
        raise MissingExtraError("av", "camera") from None
    return av


def av_version() -> int:
    return int(load_av().__version__.split(".")[0])


class VideoFrame:
    """It wraps one of PyAV's, and gives it as a player shows it. Threads may share one."""

    def __init__(self, frame: Any) -> None:
        self._frame, self.width, self.height = frame, frame.width, frame.height
        if hasattr(frame, "color_trc"):  # PyAV 17 refuses some, though it never converts them
            frame.color_trc = frame.color_primaries = _UNSPECIFIED
        # Before PyAV 18, `frame.side_data` is a cycle, which keeps each frame until a collection.
        matrix = load_av().sidedata.sidedata.SideDataContainer(frame).get("DISPLAYMATRIX")
        self._matrix = None if matrix is None else np.frombuffer(bytes(matrix), np.int32).tolist()

    def whole(self) -> Pixels:
        return self._converted(format="rgb24")

    def shrinks_to(self, size: int) -> bool:
        """Whether `squared` gives what resizing the whole would, in every version of PyAV."""
        is_plain = self._frame.format.name.startswith(("yuv", "nv"))
        return is_plain and not self._frame.interlaced_frame and min(self.width, self.height) > size

    def squared(self, size: int) -> Pixels:
        """Resize it as `prepare` does. Only planar RGB keeps a colour for every pixel."""
        options = {"width": size, "height": size, "interpolation": "BILINEAR"}
        return np.ascontiguousarray(self._converted(format="gbrp", **options))

    def _converted(self, **options: object) -> Pixels:
        """PyAV before 17 heeds the colour matrix only if another is asked for."""
        av, frame = load_av(), self._frame
        options |= {"dst_colorspace": "ITU601", "src_color_range": frame.color_range}
        if av_version() >= 17:
            options["threads"] = 1  # starting more takes longer than the work
        try:
            converted = av.video.reformatter.VideoReformatter().reformat(frame, **options)
        except (av.FFmpegError, ValueError):
            raise ImageError(f"cannot convert a frame of the format {frame.format.name}") from None
        return self._upright(converted.to_ndarray())

    def _upright(self, pixels: Pixels) -> Pixels:
        if self._matrix is None:
            return pixels
        a, b, _, c, d, *_ = self._matrix  # x' = ax + cy; y' = bx + dy
        if abs(b) > abs(a):
            pixels, a, d = pixels.swapaxes(0, 1), c, b
        return pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]
