import json

import av
import numpy as np
import pytest
from PIL import Image

from edgecdl.store.inputs import read_unlabelled
from edgecdl_runtime import ImageError
from edgecdl_runtime.frames.video import video_frames
from edgecdl_runtime.frames.yuv import VideoFrame
from tests.support import (
    frames,
    run,
    write_video,
)


def test_a_video_in_a_folder_gives_each_frames_own_prediction(device, tmp_path):
    pictures = frames(0, 12)
    (card := tmp_path / "card").mkdir()
    write_video(card / "take.avi", pictures).rename(card / "take: 100%d.AVI")
    result = run("device", "run", card, "--state", device.state, "--json")
    assert [json.loads(line) for line in result.stdout.splitlines()] == [
        {"path": f"{card}/take: 100%d.AVI", "frame": n, **device.classifier.predict(p).as_dict()}
        for n, p in enumerate(pictures)
    ]


def test_predict_takes_a_video_that_is_named_and_tells_of_those_in_a_folder(learnt, day, tmp_path):
    video = write_video(tmp_path / "clip.AVI", frames(0, 40, ["rows", "checks"]))
    (tmp_path / "photo.png").symlink_to(day / "rows/0.png")
    result = run("predict", learnt / "model.onnx", tmp_path, video, "--json")
    lines = map(json.loads, result.stdout.splitlines())
    found = [(line.get("frame"), line["label"]) for line in lines]
    assert found == [(None, "rows"), *enumerate(["rows", "checks"] * 20)]
    assert "videos passed over: 1" in result.stderr


@pytest.mark.parametrize("rotation", [0, 90, 180, 270])
@pytest.mark.parametrize("hflip", [False, True])
def test_a_phones_video_is_turned_and_mirrored_as_a_player_would(tmp_path, rotation, hflip):
    (frame,) = frames(0, 1)
    path = write_video(tmp_path / "phone.mov", [frame], rotation=rotation, hflip=hflip)
    ((found, _),), turned = video_frames(path), np.rot90(frame, rotation // 90)
    for pixels in (found.whole(), found.squared(len(frame))):
        np.testing.assert_array_equal(pixels, turned[:, ::-1] if hflip else turned)


@pytest.mark.parametrize(
    ("matrix", "levels", "rgb"),
    [(1, 1, [214, 101, 40]), (5, 1, [203, 92, 44]), (5, 2, [192, 95, 52])],
)
def test_a_frames_colour_matrix_and_range_are_heeded_and_its_transfer_is_not(matrix, levels, rgb):
    planes = np.repeat(np.uint8([120, 90, 180]), [256, 64, 64]).reshape(24, 16)
    frame = av.VideoFrame.from_ndarray(planes, "yuv420p")
    frame.colorspace, frame.color_range = matrix, levels
    if hasattr(frame, "color_trc"):
        frame.color_trc = 9  # logarithmic
    for pixels in (VideoFrame(frame).whole(), VideoFrame(frame).squared(8)):
        assert np.abs(pixels - np.array(rgb)).max() <= 3


@pytest.mark.parametrize("name", ["a.3gp", "a.flv", "a.hevc", "a.gif", "a.webp", "a.png"])
def test_other_kinds_of_video_and_animation_give_a_label_for_each_frame(
    device, project, tmp_path, name
):
    (card := tmp_path / "card").mkdir()
    codec = {"a.3gp": "libx264", "a.flv": "flv", "a.hevc": "libx265"}.get(name)
    first, *others = map(Image.fromarray, frames(0, 12))
    if codec:
        write_video(card / name, frames(0, 12), codec, "yuv420p")
    else:
        first.save(card / name, save_all=True, append_images=others)
    result = run("device", "run", card, "--state", device.state, "--json")
    assert [json.loads(line)["frame"] for line in result.stdout.splitlines()] == list(range(12))
    assert (result.exit_code, len(read_unlabelled(project, [card]).keys)) == (0, 12)


def test_a_whole_avi_may_promise_more_frames_than_it_has_pictures(tmp_path):
    """A camera that repeats a frame stores an empty one, and counts it."""
    path = write_video(tmp_path / "trail.avi", frames(0, 12), "mjpeg", "yuvj420p")
    data = bytearray(path.read_bytes())
    data[data.index(b"strh") + 40] = 15
    path.write_bytes(data)
    with av.open(str(path)) as video:
        assert (video.streams.video[0].frames, len(list(video_frames(path)))) == (15, 12)


@pytest.mark.parametrize("suffix", [".avi", ".mp4", ".mkv"])
def test_a_truncated_video_is_named_and_fails_the_command(device, tmp_path, suffix):
    path = write_video(tmp_path / f"cut{suffix}", frames(0, 100), "mpeg4", "yuv420p")
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    result = run("device", "run", path, "--state", device.state)
    assert result.exit_code == 1
    assert "cannot read the video" in result.stdout.splitlines()[-1]


def test_one_damaged_frame_costs_only_itself(device, tmp_path):
    path = write_video(tmp_path / "card.avi", frames(0, 20), "mjpeg", "yuvj420p")
    with av.open(str(path)) as video:
        damaged = bytes(list(video.demux())[5])
    path.write_bytes(path.read_bytes().replace(damaged, bytes(len(damaged))))
    result = run("device", "run", path, "--state", device.state)
    assert (result.exit_code, device.status().frames) == (1, 19)


def test_a_playlist_named_as_a_video_reads_no_other_file(device, tmp_path):
    write_video(tmp_path / "private.avi", frames(0, 3))
    (tmp_path / "list.avi").write_text("ffconcat version 1.0\nfile private.avi\n")
    result = run("device", "run", tmp_path / "list.avi", "--state", device.state)
    assert (result.exit_code, device.status().frames) == (1, 0)


def test_a_round_takes_a_videos_distinct_frames(project, tmp_path):
    pictures = [frame for frame in frames(0, 10) for _ in range(5)]
    video = write_video(tmp_path / "belt.avi", [*pictures, 0 * pictures[0]])
    assert len(read_unlabelled(project, [video]).keys) == 10


def test_a_video_whose_title_is_not_utf_8_is_read(tmp_path):
    path = write_video(tmp_path / "clip.mkv", frames(0, 3), "ffv1", "bgr0")
    assert b"Lavf" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"Lavf", b"L\xe4vf"))
    assert len(list(video_frames(path))) == 3


def test_a_folders_images_are_watched_in_the_order_of_their_numbers(device, day):
    lines = run("device", "run", day / "rows", "--state", device.state).stdout.splitlines()
    assert [line.split("\t")[0] for line in lines] == [f"{day}/rows/{n}.png" for n in range(30)]


def test_a_codec_that_ffmpeg_lacks_is_named_as_the_cause(tmp_path):
    path = write_video(tmp_path / "odd.avi", frames(0, 3), "mjpeg", "yuvj420p")
    path.write_bytes(path.read_bytes().replace(b"MJPG", b"QQQQ"))
    with pytest.raises(ImageError, match="no decoder"):
        list(video_frames(path))
