import io
import stat
import subprocess
import sys
import threading
import zipfile

import numpy as np
import pytest
from nacl.signing import SigningKey
from PIL import Image

from edgecdl.registry import Registry
from edgecdl_runtime import Classifier, Device
from edgecdl_runtime.errors import EdgecdlError, FormatError, InputError
from edgecdl_runtime.formats.bundle import Bundle
from tests.support import new_project, write_domain


def test_every_kind_of_picture_gives_the_same_prediction(learnt, day):
    classifier, path = Classifier(learnt / "model.edgecdl"), day / "rows/0.png"
    expected = classifier.predict(path)
    assert expected.label == "rows"
    with Image.open(path) as image:
        for picture in (str(path), path.read_bytes(), image, np.array(image)):
            assert classifier.predict(picture) == expected
        assert classifier.predict(np.array(image)[..., ::-1], color="bgr") == expected


def test_running_statistics_match_numpy_over_all_frames(device, day, tmp_path):
    predictions = [device.predict(path) for path in sorted(day.rglob("*.png"))]
    statistics = device.pack(tmp_path / "day.pack").manifest.statistics
    assert statistics.counts.sum() == device.status().frames == 90
    rows = np.array([found.embedding for found in predictions if found.label == "rows"], float)
    np.testing.assert_allclose(statistics.means[2], rows.mean(0), atol=1e-9)
    np.testing.assert_allclose(statistics.variances[2], rows.var(0), atol=1e-9)


def test_a_pack_shows_nothing_to_others_and_opens_only_in_its_project(
    device, project, day, tmp_path
):
    device.predict(day / "rows/0.png")
    (sample,) = device.pack(tmp_path / "one.pack").samples
    data = (tmp_path / "one.pack").read_bytes()
    assert sample[-64:] not in data
    assert b"camera" not in data
    assert Registry(project.folder / "store").open_pack(data, "pack").samples == [sample]
    with pytest.raises(FormatError, match="another project"):
        Registry(new_project(tmp_path / "other").folder / "store").open_pack(data, "pack")


def test_a_pack_from_a_device_that_is_not_enrolled_is_refused(device, project, tmp_path):
    device.pack(tmp_path / "one.pack")
    (project.folder / "store/devices/camera.json").unlink()
    with pytest.raises(FormatError, match="not signed by an enrolled device"):
        project.adapt(tmp_path / "one.pack", "dusk")


def test_a_pack_never_overwrites_another(device, tmp_path):
    device.pack(tmp_path / "one.pack")
    with pytest.raises(InputError, match="name a new file"):
        device.pack(tmp_path / "one.pack")


def truncated(data, _):
    return data[:-100]


def altered(data, _):
    output = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as source, zipfile.ZipFile(output, "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b'"release": 1', b'"release": 9'))
    return output.getvalue()


def foreign(data, _):
    return Bundle.from_bytes(data, "bundle").to_bytes(SigningKey.generate())


def resigned(data, key, **changes):
    bundle = Bundle.from_bytes(data, "bundle")
    return Bundle(bundle.manifest.model_copy(update=changes), bundle.graph).to_bytes(key)


def older(data, key):
    return resigned(data, key, release=0)


def newer_schema(data, key):
    return resigned(data, key, release=2, schema_number=99)


def failing_probes(data, key):
    card = Bundle.from_bytes(data, "bundle").manifest.card
    wrong = card.probes.model_copy(update={"embeddings": -card.probes.embeddings})
    return resigned(data, key, release=2, card=card.model_copy(update={"probes": wrong}))


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (truncated, "truncated"),
        (altered, "altered after it was signed"),
        (foreign, "another project"),
        (older, "older than the installed"),
        (newer_schema, "upgrade edgecdl"),
        (failing_probes, "fails its probes"),
    ],
)
def test_a_bad_bundle_is_refused_and_the_old_model_runs_on(
    device, learnt, day, tmp_path, spoil, reason
):
    key = Registry(learnt / "project/store").signing_key()
    (tmp_path / "bad.edgecdl").write_bytes(spoil((learnt / "model.edgecdl").read_bytes(), key))
    with pytest.raises(EdgecdlError, match=reason):
        device.install(tmp_path / "bad.edgecdl")
    assert Device(device.state).status().release == 1
    assert device.predict(day / "rows/0.png").label == "rows"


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


def test_a_failed_commit_reaches_the_caller_and_loses_no_frame(device, day):
    buffer = device.state / "buffer.sqlite"
    buffer.write_bytes(b"damaged" * 100)
    device.predict(day / "rows/0.png")
    for thread in threading.enumerate():
        if isinstance(thread, threading.Timer):
            thread.join()
    with pytest.raises(FormatError, match="cannot be used"):
        device.flush()
    buffer.write_bytes(b"")
    assert device.status().frames == 1
