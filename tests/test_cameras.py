"""Several cameras, their regions and boxes, from a device to the host."""

import json

import numpy as np
import pytest
from PIL import Image

from edgecdl.fleet import collect, run_cycle
from edgecdl.store.inputs import read_labelled
from edgecdl_runtime import Classifier, Device
from edgecdl_runtime.errors import InputError
from tests.support import CLASSES, DUSK, SIZE, enrol, frames, key_of, run, run_json

TILES = frames(0, 12)
FRAME = np.hstack(TILES)
BOXES = [(SIZE * number, 0, SIZE * (number + 1), SIZE) for number in range(12)]


def test_each_box_gets_its_own_crops_prediction_from_any_kind_of_frame(device, tmp_path):
    expected, exif = list(map(device.classifier.predict, TILES)), Image.Exif()
    exif[0x0112] = 6  # it is stored turned
    Image.fromarray(np.rot90(FRAME)).save(path := tmp_path / "frame.png", exif=exif)
    with Image.open(path) as image:
        calls = [
            (FRAME, BOXES),
            (path, np.array(BOXES)),
            (image, BOXES),
            (FRAME[..., ::-1], BOXES, "bgr"),
        ]
        for owner, call in zip([device, device.classifier] * 4, calls + calls[::-1], strict=True):
            for found, own in zip(owner.predict_regions(*call), expected, strict=True):
                assert found.probabilities == pytest.approx(own.probabilities, abs=1e-4)
    best = expected[0].top(1)
    assert (best, sum(expected[0].probabilities.values())) == (
        {"checks": expected[0].confidence},
        pytest.approx(1),
    )
    assert device.predict_regions(FRAME, [(-9, -0.5, 31.2, 99)]) == expected[:1]
    assert (device.predict_regions(FRAME, []), device.status().buffer_samples) == ([], 12)


@pytest.mark.parametrize(
    ("box", "cause"),
    [
        ((40, 0, 32, 32), "width and height"),
        ((0.1, 0.1, 0.9, 0.9), "shares"),
        ((999, 0, 1030, 32), "outside"),
        ((0, 0, float("nan"), 9), "expected"),
        (7, "expected"),
    ],
)
def test_a_box_that_cannot_be_meant_is_refused(learnt, box, cause):
    with pytest.raises(InputError, match=cause):
        Classifier(learnt / "model.onnx").predict_regions(FRAME, [box])


def test_top_gives_the_likeliest_classes_in_each_form(learnt, day):
    command = ("predict", learnt / "model.onnx", day / "rows/0.png", "--top")
    found = run_json(*command, 2)["probabilities"]
    assert (len(found), next(iter(found))) == (2, "rows")
    assert run(*command, 2).stdout.split("\t")[1::2] == list(found)
    header, row = run(*command, 4, "--csv").stdout.splitlines()
    assert (header.count(","), row.count(","), list(found)[1] in row) == (10, 10, True)


@pytest.mark.parametrize("header", ["left,top,right,bottom", "xmin,ymin,xmax,ymax"])
def test_the_host_cuts_a_lists_boxes_as_a_device_does(project, learnt, tmp_path, header):
    Image.fromarray(FRAME).save(tmp_path / "frame.png")
    rows = [f"frame.png,{CLASSES[n % 3]},{','.join(map(str, box))}" for n, box in enumerate(BOXES)]
    (listing := tmp_path / "boxes.csv").write_text("\n".join([f"path,label,{header}", *rows]))
    assert list(read_labelled(project, listing, "lot").origins) == list(map(key_of, TILES))
    assert project.evaluate(listing).count == 12
    assert run_json("eval", listing, "--model", learnt / "model.onnx")["accuracy"] > 0.9
    for columns, box in ((header, "5,0,,9"), (header, "1.220,0,1.370,9"), ("x,y,w,h", "0,0,9,9")):
        listing.write_text(f"path,label,{columns}\nframe.png,rows,{box}")
        with pytest.raises(InputError, match=r"line [12]"):
            project.evaluate(listing)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["camera", "add", "a/b", "rtsp://127.0.0.1"], "not allowed"),
        (["camera", "add", "north", "rtsp://127.0.0.1"], "already"),
        (["camera", "add", "b", "rtsp://127.0.0.1", "--region", "0,0,1,1"], "no name"),
        (["camera", "add", "b", "rtsp://127.0.0.1", "--region", "A=0,0,64,48"], "shares"),
        (["camera", "add", "b", "rtsp://127.0.0.1", "--region", "A=0,0,1"], "four numbers"),
        (["camera", "add", "b", "rtsp://127.0.0.1", "--region", "A\nB=0,0,1,1"], "control"),
        (["camera", "add", "b", "rtsp://127.0.0.1", *["--region", "A=0,0,1,1"] * 2], "two regions"),
        (["camera", "add", "b", "rtsp://127.0.0.1", "--size", "64x48"], "V4L2"),
        (["camera", "remove", "south"], "no camera"),
        (["configure", "--region", "0,0,1,1", "--region", "0,0,0.5,1"], "camera add"),
        (["configure", "--mqtt", "mqtt://me:a#b@127.0.0.1"], "%23"),
        (["configure", "--mqtt", "mqtt://127.0.0.1/a+"], "prefix"),
    ],
)
def test_a_wrong_setting_is_explained_and_changes_nothing(device, arguments, cause):
    where = ("--state", device.state)
    run_json("device", "camera", "add", "north", "/dev/video0", "--region", "A=0,0,1,1", *where)
    before = (device.state / "settings.json").read_bytes()
    result = run("device", *arguments, *where)
    assert (result.exit_code > 0, cause in result.stderr) == (True, True)
    assert (device.state / "settings.json").read_bytes() == before


def test_a_camera_whose_folder_is_gone_stops_no_other(device, day, tmp_path):
    (tmp_path / "card").mkdir()
    for name, source in (("gone", tmp_path / "card"), ("here", day / "rows")):
        run_json("device", "camera", "add", name, source, "--state", device.state)
    result = run("device", "run", "--state", device.state, "--json")
    assert [json.loads(line)["camera"] for line in result.stdout.splitlines()] == ["here"] * 30
    assert (result.exit_code, "holds no images" in result.stderr) == (1, True)


def test_a_busy_camera_crowds_no_other_out_of_the_buffer(device):
    device.settings.change(device.state, max_samples=30)
    with Device(device.state) as small:
        for camera, count in (("busy", 300), ("quiet", 6), ("late", 100)):
            for frame in frames(count, count):
                small.predict(frame, camera=camera)
        found = {
            name: (own.frames, own.buffer_samples) for name, own in small.status().cameras.items()
        }
    assert found == {"busy": (300, 12), "quiet": (6, 6), "late": (100, 12)}


def test_each_camera_has_its_own_drift_problems_and_domain_on_the_host(host):
    device, black = enrol(host, "gate"), np.zeros((SIZE, SIZE, 3), np.uint8)
    for calm, dusk in zip(frames(3, 90), frames(4, 90, light=DUSK), strict=True):
        for camera, frame in (("calm", calm), ("dusk", dusk), ("capped", black)):
            device.predict(frame, camera=camera)
    device.sync()
    host.exchange().remove(host.exchange().list("packs")[0])  # it is lost, and sent again
    device.sync()
    run_json("assign", "gate", "--camera", "dusk", "--domain", "roof", "--project", host.folder)
    row, status = run_json("fleet", "--project", host.folder)[1], device.status()
    for name, own in status.cameras.items():
        assert (row["cameras"][name]["drifted"], own.drift > 1) == (name == "dusk",) * 2
    assert row["problems"] == ["camera capped: black or blank frames"]
    decisions = run_cycle(host, device="cpu", epochs=1).decisions
    assert [(d.domain, d.outcome, d.images) for d in decisions] == [
        ("field", "no drift", 90),
        ("roof", "accepted", 90),
    ]
    run_json("device", "camera", "remove", "capped", "--state", device.state)
    device.sync(), collect(host)
    assert (host.forget_domain("roof").images, host.inbox.count("gate")) == (90, 90)
    assert list(host.inbox.cameras()["gate"]) == ["calm", "dusk"]
