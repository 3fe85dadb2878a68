"""Decode video, through PyAV."""

from collections.abc import Callable, Iterator
from itertools import takewhile
from pathlib import Path
from typing import Any

from edgecdl_runtime.errors import ImageError
from edgecdl_runtime.frames.yuv import VideoFrame, av_version, load_av

# None of these can name other files, as a playlist does.
_FILE_FORMATS = (
    "mov,avi,matroska,mpeg,mpegts,asf,flv,ogg,mxf,nut,ivf,dv,dhav,yuv4mpegpipe,"
    "h264,hevc,obu,m4v,mpegvideo,mjpeg,jpeg_pipe"
)
_UNTIMED = 1 / 25  # the seconds of a frame that does not tell


def video_frames(path: Path) -> Iterator[tuple[VideoFrame, float]]:
    """Yield every frame that can be read, and its seconds. Damage then raises `ImageError`."""
    av, count, damaged = load_av(), 0, 0
    try:
        options = {"format_whitelist": _FILE_FORMATS}
        with open_container(f"file:{path}", container_options=options) as video:
            promised, reached = _seconds(video, path), 0.0
            for frame in decoded(video):
                if frame is None:
                    damaged += 1
                    continue
                count, seconds = count + 1, float(frame.duration * (frame.time_base or 0))
                reached = max(reached, (frame.time or 0) + seconds)
                yield VideoFrame(frame), seconds or _UNTIMED
    except (av.FFmpegError, OSError) as error:
        raise ImageError(f"cannot read the video after {count} frames: {error.strerror}") from None
    if not count or 0 < reached < 0.9 * promised:
        raise ImageError(f"cannot read the video after {count} frames: it is cut short")
    if damaged:
        raise ImageError(f"cannot read the video whole: {damaged} damaged frames were skipped")


def decoded(container: Any, should_end: Callable[[], bool] = bool) -> Iterator[Any]:
    """Yield the frames, and None for each packet that is damaged.

    `should_end` is asked at each packet, since sound may go on when the picture has stopped.
    The decoder gets no frame threads: at a damaged packet, they lose the frames in hand.
    """
    wanted = [stream.index for stream in container.streams.video[:1]]
    if wanted and container.streams.video[0].codec_context is None:  # older PyAV would crash
        raise ImageError("FFmpeg has no decoder for the video's codec; convert it to H.264")
    for packet in takewhile(lambda _: not should_end(), container.demux()) if wanted else ():
        if packet.stream.index in wanted:
            try:
                yield from packet.decode()
            except load_av().FFmpegError:
                yield None


def open_container(source: str, **options: Any) -> Any:
    """Before PyAV 19, a tag that is not UTF-8 is an error unless it is told otherwise."""
    lenient = {"metadata_errors": "ignore"} if av_version() < 19 else {}
    return load_av().open(source, **options, **lenient)


def _seconds(container: Any, path: Path) -> float:
    """Return the length that the header gives the picture, or 0. Its sound may last longer."""
    if container.format.name == "avi" and _has_its_stated_size(path):
        return 0  # its length also counts empty frames, which repeat the one before
    for stream in container.streams.video[:1]:
        if stream.duration:
            return float(stream.duration * stream.time_base)
    return float(container.duration or 0) / 1e6 if len(container.streams) == 1 else 0


def _has_its_stated_size(avi: Path) -> bool:
    with avi.open("rb") as file:
        stated = int.from_bytes(file.read(8)[4:], "little")
    return 0 <= avi.stat().st_size - (8 + stated) < 2**20  # cameras pad; more is a further part
