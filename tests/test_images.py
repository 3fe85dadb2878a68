"""One picture, saved in every way that people have it, must reach the model the same."""

import csv
import io
import struct
import subprocess
import sys
import zlib

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from edgecdl.data.pictures import Forms, Pictures, png
from edgecdl.store.inputs import read_entries
from edgecdl.store.library import Library
from edgecdl_runtime import ImageError
from edgecdl_runtime.classifier import attempt
from edgecdl_runtime.frames.arrays import from_array
from edgecdl_runtime.frames.images import WHOLE, detach, prepare
from edgecdl_runtime.frames.yuv import VideoFrame
from edgecdl_runtime.server import make_app
from tests.support import SIZE, frames, run

ROWS, COLUMNS = np.mgrid[:60, :90]
COLOUR = Image.fromarray(np.dstack([4 * ROWS, 2 * COLUMNS, 250 - ROWS - COLUMNS]).astype(np.uint8))
GREY = COLOUR.convert("L")
DEEP = Image.fromarray(np.array(GREY, np.uint16) * 257)
TURNS = {  # what each EXIF orientation's camera stored
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}

ODD_EXIF = b"Exif\0\0II*\0" + struct.pack(  # orientation 6, and a resolution that is text
    "<IH HHII HHI4s I", 8, 2, 0x0112, 3, 1, 6, 0x011A, 2, 3, b"72", 0
)


def turned(orientation, suffix):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return (
        f"turned-{orientation}{suffix}",
        COLOUR.transpose(TURNS[orientation]),
        COLOUR,
        {"exif": exif},
    )


def cut_out(image, mode):
    """Return it with a transparent corner that hides black, and as it looks on white."""
    hidden, seen = image.convert("RGBA"), image.convert("RGB")
    hidden.paste((0, 0, 0, 0), (0, 0, 30, 30))
    seen.paste("white", (0, 0, 30, 30))
    return hidden.quantize() if mode == "P" else hidden.convert(mode), seen


SAVED = [
    *((f"plain{suffix}", COLOUR, COLOUR, {}) for suffix in (".JPG", ".jpeg", ".Png", ".BMP")),
    *((f"plain{suffix}", COLOUR, COLOUR, {}) for suffix in (".tif", ".TIFF", ".webp", ".PPM")),
    ("progressive.jpg", COLOUR, COLOUR, {"progressive": True}),
    ("packed.tif", COLOUR, COLOUR, {"compression": "tiff_lzw"}),
    ("phone.jpg", COLOUR, COLOUR, {"format": "MPO", "save_all": True, "append_images": [GREY]}),
    ("misnamed.jpg", COLOUR, COLOUR, {"format": "PNG"}),
    *((f"cmyk{suffix}", COLOUR.convert("CMYK"), COLOUR, {}) for suffix in (".jpg", ".tif")),
    *((f"palette{suffix}", COLOUR.quantize(), COLOUR, {}) for suffix in (".png", ".bmp", ".gif")),
    *((f"grey{suffix}", GREY, GREY.convert("RGB"), {}) for suffix in (".jpg", ".png", ".pgm")),
    *((f"deep{suffix}", DEEP, GREY.convert("RGB"), {}) for suffix in (".png", ".tif")),
    ("deep.pgm", DEEP.convert("I"), GREY.convert("RGB"), {}),
    *((f"clear{suffix}", *cut_out(COLOUR, "RGBA"), {}) for suffix in (".png", ".webp", ".tif")),
    ("clear-palette.png", *cut_out(COLOUR, "P"), {}),
    ("clear-grey.png", *cut_out(GREY, "LA"), {}),
    *(turned(orientation, ".jpg") for orientation in TURNS),
    ("turned-grey.tif", GREY.transpose(TURNS[6]), GREY.convert("RGB"), {"tiffinfo": {0x0112: 6}}),
    ("bad-exif.jpg", COLOUR, COLOUR, {"exif": b"Exif\0\0" + bytes(100), "dpi": (72, 72)}),
    ("odd-tag.jpg", COLOUR.transpose(TURNS[6]), COLOUR, {"exif": ODD_EXIF}),
    *(turned(6, suffix) for suffix in (".png", ".tif", ".webp")),
]


@pytest.mark.parametrize(("name", "image", "seen", "options"), SAVED, ids=[s[0] for s in SAVED])
def test_training_and_the_device_see_the_picture_itself(tmp_path, name, image, seen, options):
    (tmp_path / "class").mkdir()
    image.save(path := tmp_path / "class" / name, **options)
    pictures = Pictures(SIZE, None, Library(tmp_path))
    ((key, _),), _ = read_entries(tmp_path, [], pictures, keep=True)
    (trained,) = pictures.pixels([key])
    assert np.abs(prepare(pictures.file(key), SIZE).astype(int) - trained).mean() < 2
    with Image.open(path) as opened:
        for picture in (path, path.read_bytes(), opened):
            np.testing.assert_array_equal(prepare(picture, SIZE), trained)
    assert np.abs(trained.astype(int) - prepare(seen, SIZE)).mean() < 4


def grey_tiff(bits, data, photometric=1):
    tags = {256: 2, 257: 1, 258: bits, 259: 1, 262: photometric, 273: 8, 278: 1, 279: len(data)}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<I8sH", 16, data, len(tags)) + entries + bytes(4)


def test_a_deep_tiff_is_scaled_from_its_own_range_or_refused():
    assert (prepare(grey_tiff(12, b"\xc0\x0c\x00"), SIZE) == 0xC0).all()
    assert (prepare(grey_tiff(16, b"\x00\xc0" * 2, photometric=0), SIZE) == 0x3F).all()
    with pytest.raises(ImageError, match="32-bit"):
        prepare(grey_tiff(32, b"\xc0\0\0\0" * 2), SIZE)


def test_the_transparent_level_of_a_deep_png_is_white():
    dark, file = Image.fromarray(np.full((4, 4), 300, np.uint16)), io.BytesIO()
    dark.save(file, "PNG", transparency=300)
    assert (prepare(file.getvalue(), SIZE) == 255).all()


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=300)
@given(st.sampled_from(["JPEG", "TIFF", "WEBP", "PNG"]), st.integers(0, 300), st.binary(max_size=2))
def test_a_damaged_header_is_never_more_than_an_unreadable_image(kind, at, junk):
    file, (_, image, _, options) = io.BytesIO(), turned(6, "")
    image.save(file, kind, **options)
    file.seek(at)
    file.write(junk)
    found = attempt(lambda data: prepare(data, SIZE), file.getvalue())
    assert isinstance(found, ImageError) or found.shape == (SIZE, SIZE, 3)


def test_a_large_jpeg_gives_nearly_the_pixels_of_the_same_frame_as_an_array():
    frame, file = Image.fromarray(frames(0, 1)[0]).resize((1920, 1080)), io.BytesIO()
    frame.save(file, "JPEG", quality=95)
    assert (
        np.abs(prepare(file.getvalue(), 224) - prepare(np.array(frame), 224).astype(int)).mean() < 2
    )


def test_a_grey_array_is_read_and_so_is_one_with_a_padding_channel():
    grey, padded = np.array(GREY), np.dstack([np.array(COLOUR)[..., ::-1], 0 * np.array(GREY)])
    for array in (grey, grey[..., None]):
        np.testing.assert_array_equal(prepare(array, SIZE), prepare(GREY, SIZE))
    np.testing.assert_array_equal(prepare(padded, SIZE, "bgr"), prepare(COLOUR, SIZE))


@pytest.mark.parametrize(
    ("array", "named"),
    [
        (np.array(COLOUR) / 255, "floating-point"),
        (np.array(COLOUR, np.float32), "floating-point"),
        (np.array(COLOUR).transpose(2, 0, 1), "channels-first"),
        (np.array(GREY)[None], "channels-first"),
        (np.array(COLOUR)[None], "batch"),
        (np.array(DEEP), "uint16"),
        (np.array(COLOUR).reshape(-1, 3), "flat"),
        (np.frombuffer(b"an encoded file", np.uint8)[:, None], "flat"),
    ],
)
def test_other_arrays_are_refused_by_name(array, named):
    with pytest.raises(ImageError, match=named):
        prepare(array, SIZE)


def header(width, height):
    """A PNG that claims this size, and has no pixels."""
    chunk = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return (
        b"\x89PNG\r\n\x1a\n\0\0\0\r"
        + chunk
        + struct.pack(">I", zlib.crc32(chunk))
        + b"\0\0\0\0IDAT"
    )


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_the_pixel_limit_lies_above_a_phones_and_is_checked_before_decoding(device):
    with pytest.raises(ImageError, match="truncated"):
        prepare(header(16320, 12240), SIZE)
    for side in (16_000, 10**6):
        with pytest.raises(ImageError, match="over 250 megapixels"):
            prepare(header(side, side), SIZE)
    response = make_app(device, None).test_client().post("/predict", data=header(8000, 8000))
    assert (response.status_code, "50 megapixels" in response.json["error"]) == (400, True)


def test_names_stay_text_in_csv(learnt, day, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = ["=1+1.png", "@a.png", 'é, "b";=c\n.png']
    for name in names:
        (tmp_path / name).write_bytes((day / "rows/0.png").read_bytes())
    (tmp_path / "+cut.png").write_bytes(b"")
    result = run("predict", learnt / "model.onnx", ".", "--csv")
    rows = list(csv.DictReader(io.StringIO(result.stdout_bytes.decode("utf-8-sig"))))
    assert [(row["path"], row["predicted"], bool(row["error"])) for row in rows] == [
        ("'+cut.png", "", True),
        ("'=1+1.png", "rows", False),
        ("'@a.png", "rows", False),
        (names[2], "rows", False),
    ]
    assert result.exit_code == 1


@given(
    st.integers(1, 16), st.integers(5, 9), st.integers(5, 9), st.sampled_from([3, 4]), st.booleans()
)
def test_a_large_array_is_averaged_over_whole_blocks(factor, rows, columns, channels, is_view):
    shape = (factor * rows, factor * columns, channels)
    array = np.random.default_rng(factor).choice(np.uint8([0, 7, 130, 255, 255]), shape)
    array[:factor] = 255
    array = np.pad(array, [(1, 1), (1, 1), (0, 0)])[1:-1, 1:-1] if is_view else array
    means = array[..., 2::-1].reshape(rows, factor, columns, factor, 3).mean((1, 3))
    found = np.array(from_array(array, "bgr", min(rows, columns)))
    np.testing.assert_array_equal(found, np.floor(means + 0.5))


@pytest.mark.parametrize("shape", [(1080, 1920), (1081, 1921), (720, 1280), (500, 301)])
@pytest.mark.parametrize("region", [WHOLE, (0.1, 0.3, 0.9, 1)])
def test_every_way_in_gives_nearly_the_same_pixels_and_loses_no_thin_line(shape, region):
    frame = np.full((*shape, 3), (200, 160, 40), np.uint8)
    frame[-1], frame[:, shape[1] // 2 + 1] = 0, 0
    exact = prepare(Image.fromarray(frame), 224, region=region).astype(int)
    reversed_copy = frame[..., ::-1].copy()
    ways = [
        prepare(frame, 224, region=region),
        prepare(reversed_copy, 224, "bgr", region),
        prepare(reversed_copy[..., ::-1], 224, region=region),
        prepare(detach(frame, 224, region=region), 224, region=region),
    ]
    assert all(np.array_equal(ways[0], other) for other in ways)
    yuv = av.VideoFrame.from_ndarray(frame, "rgb24").reformat(format="yuv444p")
    for found in (ways[0], prepare(VideoFrame(yuv), 224, region=region)):
        assert np.abs(found - exact).mean() < 1
        for line in (np.s_[-4:, 50], np.s_[50, 105:120]):
            darkness, expected = (
                (p[50, 50, 0] - p[line][:, 0].astype(int)).sum() for p in (found, exact)
            )
            assert darkness > 0.75 * expected > 0


def test_an_array_has_the_key_of_its_lossless_file():
    frame = np.random.default_rng(0).integers(256, size=(480, 640, 3), dtype=np.uint8)
    assert Forms.of(frame, 224, keep=False).key == Forms.of(png(frame), 224, keep=False).key


def test_a_thread_may_go_on_with_large_frames_when_the_main_one_has_ended():
    program = """
import threading, numpy
from edgecdl_runtime.frames.images import prepare

def later():
    threading.main_thread().join()
    print(prepare(numpy.full((1080, 1920, 3), 7, "uint8"), 224).min())

threading.Thread(target=later).start()
"""
    assert subprocess.check_output([sys.executable, "-c", program]) == b"7\n"
