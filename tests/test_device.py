import gc
import io
import os
import stat
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from edgecdl.store.devices import Devices
from edgecdl_runtime import Classifier, Device
from edgecdl_runtime.errors import FormatError, InputError
from tests.support import (
    CLASSES,
    SIZE,
    feed,
    frames,
    new_project,
    run,
    run_json,
    wait_until,
    write_domain,
)


def noisy(pixels, count, grain=2):
    random = np.random.default_rng(0)
    noise = random.normal(0, grain, (count, SIZE, SIZE, 3))
    return list((pixels + noise).round().clip(0, 255).astype(np.uint8))


def test_every_kind_of_picture_gives_the_same_prediction(learnt, day):
    classifier, path = Classifier(learnt / "model.edgecdl"), day / "rows/0.png"
    expected = classifier.predict(path)
    assert expected.label == "rows"
    with Image.open(path) as image:
        for picture in (str(path), path.read_bytes(), image, np.array(image)):
            assert classifier.predict(picture) == expected
        assert classifier.predict(np.array(image)[..., ::-1], color="bgr") == expected


def test_a_device_takes_an_empty_crop_and_a_pipe_as_a_classifier_does(device, day):
    empty, (reader, writer) = Image.new("RGB", (0, 5)), os.pipe()
    os.write(writer, (day / "rows/0.png").read_bytes())
    os.close(writer)
    assert device.predict(f"/dev/fd/{reader}").label == "rows"
    os.close(reader)
    assert device.predict(empty) == device.classifier.predict(empty)


def test_running_statistics_match_numpy_over_all_frames(device, day, tmp_path):
    predictions = [device.predict(path) for path in sorted(day.rglob("*.png"))]
    statistics = device.pack(tmp_path / "day.pack").manifest.statistics.frames
    assert statistics.counts.sum() == device.status().frames == 90
    rows = np.array([found.embedding for found in predictions if found.label == "rows"], float)
    np.testing.assert_allclose(statistics.means[2], rows.mean(0), atol=1e-7)
    np.testing.assert_allclose(statistics.variances[2], rows.var(0), atol=1e-7)


def test_a_pack_shows_nothing_to_others_and_opens_only_in_its_project(
    device, project, day, tmp_path
):
    device.predict(day / "rows/0.png")
    (sample,) = device.pack(tmp_path / "one.pack").samples
    data = (tmp_path / "one.pack").read_bytes()
    assert sample.image[-64:] not in data
    assert b"camera" not in data
    assert Devices(project.folder / "store").open_pack(data, "pack").samples == [sample]
    with pytest.raises(FormatError, match="another project"):
        Devices(new_project(tmp_path / "other").folder / "store").open_pack(data, "pack")


def test_a_pack_from_a_device_that_is_not_enrolled_is_refused(device, project, tmp_path):
    device.pack(tmp_path / "one.pack")
    (project.folder / "store/devices/camera.json").unlink()
    with pytest.raises(FormatError, match="not signed by an enrolled device"):
        project.adapt(tmp_path / "one.pack", "dusk")


def test_a_pack_never_overwrites_another(device, tmp_path):
    device.pack(tmp_path / "one.pack")
    with pytest.raises(InputError, match="name a new file"):
        device.pack(tmp_path / "one.pack")


def test_an_enrolment_that_notepad_has_saved_is_the_same(learnt, device, tmp_path):
    text = (learnt / "camera.json").read_text()
    (tmp_path / "saved.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert Device.init(tmp_path / "other", tmp_path / "saved.json").enrolment == device.enrolment


def test_keys_are_readable_by_their_owner_only(device, learnt):
    for path in ("camera.json", "project/store/key.json", device.state / "device.json"):
        assert stat.S_IMODE((learnt / path).stat().st_mode) == 0o600


def test_device_commands_load_no_host_package(learnt, device, day):
    program = f"""
import sys
from edgecdl.cli import main
main(["predict", {str(learnt / "model.onnx")!r}, {str(day)!r}], standalone_mode=False)
main(["device", "run", {str(day)!r}, "--state", {str(device.state)!r}], standalone_mode=False)
print("loaded:", sorted({{"torch", "timm", "ot", "scipy", "onnx"}} & set(sys.modules)))
"""
    output = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True)
    lines = output.stdout.decode().splitlines()
    assert (len(lines), lines[-1]) == (181, "loaded: []")


def test_few_new_images_of_a_known_domain_are_unknown(learnt, tmp_path):
    classifier = Classifier(learnt / "model.onnx")
    paths = write_domain(tmp_path / "day", seed=5, per_class=60).rglob("*.png")
    assert np.mean([classifier.predict(path).unknown for path in paths]) < 0.1


def test_frames_are_committed_though_a_program_never_closes_its_device(device, day):
    program = "import sys, edgecdl_runtime as r; r.Device(sys.argv[1]).predict(sys.argv[2])"
    subprocess.run([sys.executable, "-c", program, device.state, day / "rows/0.png"], check=True)
    assert device.status().frames == 1


FORKING = """
import multiprocessing, os, sys, edgecdl_runtime
device = edgecdl_runtime.Device(sys.argv[1])
work = lambda count: [device.predict(sys.argv[2]) for _ in range(count)]
work(1)
child = multiprocessing.get_context("fork").Process(target=work, args=[10])
child.start()
child.join()
if os.fork():
    os.wait()
work(100)
"""


def test_a_device_that_is_made_before_a_fork_counts_each_frame_once(device, day):
    command = [sys.executable, "-c", FORKING, device.state, day / "rows/0.png"]
    subprocess.run(command, check=True, timeout=60)
    assert device.status().frames == 1 + 10 + 2 * 100


def test_frames_are_committed_while_a_program_runs_on(device):
    device.predict(frames(0, 1)[0])
    wait_until(lambda: Device(device.state).status().frames == 1)


def test_a_device_that_is_dropped_commits_and_leaves_no_thread(device):
    before = set(threading.enumerate())
    Device(device.state).predict(frames(0, 1)[0])
    gc.collect()
    assert set(threading.enumerate()) <= before
    assert device.status().frames == 1


def test_threads_and_two_devices_share_a_state_and_every_frame_counts(device):
    pictures = frames(0, 600)
    expected = [device.classifier.predict(frame) for frame in pictures]
    with Device(device.state) as second, ThreadPoolExecutor(6) as pool:
        pairs = zip([device, second] * 300, pictures, strict=True)
        assert list(pool.map(lambda pair: pair[0].predict(pair[1]), pairs)) == expected
    status = device.status()
    assert (status.frames, status.buffer_samples, status.problems) == (600, 600, [])


def test_black_and_frozen_frames_are_counted_and_a_flat_or_still_scene_is_kept_once(
    device, tmp_path
):
    flat, scene = noisy(np.array([200, 180, 90]), 20, grain=1), frames(0, 1)
    feed(device, [*noisy(0, 20), *flat, *noisy(scene[0], 20), *scene * 10])
    pack = device.pack(tmp_path / "one.pack")
    found = pack.manifest.statistics
    assert (found.count, found.blank, found.frozen, found.distinct.sum()) == (70, 20, 9, 2)
    assert len(pack.samples) == 2


def test_every_class_of_a_skewed_stream_is_kept_in_equal_shares(device, tmp_path):
    run_json("device", "configure", "--max-samples", 30, "--state", device.state)
    stream = frames(1, 20, CLASSES[1:]) + frames(2, 400, CLASSES[:1])
    with Device(device.state) as small:
        seen = Counter(feed(small, stream))
        samples = small.pack(tmp_path / "one.pack").samples
        kept = Counter(small.classifier.predict(sample.image).label for sample in samples)
    assert max(seen.values()) > 350
    assert (set(kept), kept.total()) == (set(CLASSES), 30)
    assert max(kept.values()) <= 12


def test_samples_are_of_the_region_never_enlarged_and_with_no_exif(device, tmp_path):
    rows, columns = frames(0, 1, ["rows"])[0], frames(0, 1, ["columns"])[0]
    exif = Image.Exif()
    exif[0x010F] = "a camera's maker"
    Image.fromarray(np.hstack([rows, columns])).save(tmp_path / "both.png", exif=exif)
    for region, label in (("0,0,0.5,1", "rows"), ("0.5, 0, 1, 1", "columns")):
        run_json("device", "configure", "--region", region, "--state", device.state)
        assert run_json("device", "run", tmp_path, "--state", device.state)["label"] == label
    for sample, half in zip(device.pack(tmp_path / "p.pack").samples, (rows, columns), strict=True):
        with Image.open(io.BytesIO(sample.image)) as image:
            assert not image.getexif()
            assert np.abs(np.array(image, int) - half).mean() < 6


@pytest.mark.parametrize("region", ["0,0,640,480", "0.5,0,0.5,1", "0,0,1", "nan,0,1,1", "a,b,c,d"])
def test_a_region_outside_the_frame_is_refused(device, region):
    result = run("device", "configure", "--region", region, "--state", device.state)
    assert (result.exit_code, Device(device.state).settings.region) == (1, (0, 0, 1, 1))
    assert "region" in result.stderr


def test_neither_a_new_class_mix_nor_an_odd_frame_repeated_is_drift(device):
    feed(device, frames(7, 300) + frames(8, 300, CLASSES[:1]))
    feed(device, noisy(frames(9, 1, light=0.3)[0], 300, grain=1))
    for _ in range(45):  # nor is it new after each restart
        with Device(device.state) as restarted:
            restarted.predict(frames(9, 1, light=0.3)[0])
    status = device.status()
    assert (status.drifted, status.drift > 0) == (False, True)


def test_a_new_domain_is_drift_however_many_frames_came_before(device, tmp_path):
    feed(device, frames(7, 1500) + frames(8, 150, light=0.4))
    assert device.status().drift > 1
    feed(device, frames(9, 600))
    assert (device.status().drift < 1, device.status().drifted) == (True, True)
    assert device.pack(tmp_path / "one.pack").manifest.statistics.peak > 1
    assert not device.status().drifted
