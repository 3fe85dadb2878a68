import io
import zipfile
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest
from nacl.signing import SigningKey

from edgecdl.store.devices import Devices
from edgecdl_runtime import Device
from edgecdl_runtime.errors import EdgecdlError
from edgecdl_runtime.formats.bundle import Bundle
from tests.support import frames, run, run_json, wait_until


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


def same_release(data, key):
    bundle = Bundle.from_bytes(data, "bundle")
    return Bundle(bundle.manifest, bundle.graph + b"\x32\x01x").to_bytes(key)  # a doc string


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
        (same_release, "but another model"),
        (newer_schema, "upgrade edgecdl"),
        (failing_probes, "fails its probes"),
    ],
)
def test_a_bad_bundle_is_refused_and_the_old_model_runs_on(
    device, learnt, day, tmp_path, spoil, reason
):
    key = Devices(learnt / "project/store").signing_key()
    (tmp_path / "bad.edgecdl").write_bytes(spoil((learnt / "model.edgecdl").read_bytes(), key))
    with pytest.raises(EdgecdlError, match=reason):
        device.install(tmp_path / "bad.edgecdl")
    assert Device(device.state).status().release == 1
    assert device.predict(day / "rows/0.png").label == "rows"


@pytest.fixture
def release(learnt, tmp_path):
    """Write the learnt bundle again, as another release."""

    def write(number):
        key, path = Devices(learnt / "project/store").signing_key(), tmp_path / f"{number}.edgecdl"
        path.write_bytes(resigned((learnt / "model.edgecdl").read_bytes(), key, release=number))
        return path

    return write


def test_a_running_device_follows_installs_and_rollbacks_and_drops_no_frame(device, release):
    done, (frame,), where = Event(), frames(0, 1, ["rows"]), ("--state", device.state)

    def classify():
        labels = []
        while not done.wait(0.002):
            labels.append(device.predict(frame).label)
        return labels

    with ThreadPoolExecutor() as pool:
        running = pool.submit(classify)
        try:
            run_json("device", "install", release(2), *where)
            wait_until(lambda: device.status(thorough=False).release == 2)
            assert run_json("device", "rollback", *where)["release"] == 1
            wait_until(lambda: device.status(thorough=False).release == 1)
        finally:
            done.set()
    assert running.result() == ["rows"] * device.status().frames


def test_a_release_that_fails_to_load_once_is_tried_again(device, release, monkeypatch):
    monkeypatch.setattr("edgecdl_runtime.device.running.SECONDS_TO_RETRY", 0)
    Device(device.state).install(release(2))
    with (device.state / "bundles/2.edgecdl").open("r+b", buffering=0) as file:
        file.write(b"??")
        assert device.status().release == 1
        file.seek(0)
        file.write(b"PK")
    assert (device.status().release, device.status().problems) == (2, [])


def test_only_two_releases_are_kept_so_one_rollback_is_possible(device, release):
    for number in (2, 3):
        device.install(release(number))
    assert device.rollback().release == 2
    result = run("device", "rollback", "--state", device.state)
    assert (result.exit_code, device.status().release) == (1, 2)
    assert "no earlier model" in result.stderr


def test_a_bundle_that_rots_on_the_disk_gives_way_to_the_one_before(device, release):
    device.install(release(2))
    (device.state / "bundles/2.edgecdl").write_bytes(release(2).read_bytes()[:-9])
    status = Device(device.state).status()
    assert status.release == 1
    assert "release 2 does not run" in status.problems[0]
    assert Device(device.state).install(release(2)).release == 2
