"""A release proves itself on the device. Its faults are real: they are built into its graph."""

import multiprocessing
import os
from contextlib import suppress
from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from edgecdl.fleet import publish
from edgecdl_runtime import Device
from edgecdl_runtime.errors import BackendError, ImageError
from edgecdl_runtime.formats.bundle import Bundle
from tests.support import enrol, feed, frames, run, run_json

DARK = frames(0, 30, light=0.1)


def overflowing_in_the_dark(project, path, release):
    """Write release 1 again, with logits that are NaN for a dark picture. Probes are brighter."""
    bundle = Bundle.from_bytes(project.releases.bundle(1).read_bytes(), "it")
    model = onnx.load_from_string(bundle.graph)
    (last,) = (node for node in model.graph.node if "logits" in node.output)
    last.output[0] = "sound"
    constants = {"least": 30, "zero": 0}
    model.graph.initializer.extend(
        numpy_helper.from_array(np.float32(value), name) for name, value in constants.items()
    )
    model.graph.node.extend(
        [
            helper.make_node("Cast", ["image"], ["levels"], to=onnx.TensorProto.FLOAT),
            helper.make_node("ReduceMean", ["levels"], ["light"], keepdims=0),
            helper.make_node("Sub", ["light", "least"], ["spare"]),
            helper.make_node("Sqrt", ["spare"], ["root"]),
            helper.make_node("Mul", ["root", "zero"], ["fault"]),
            helper.make_node("Add", ["sound", "fault"], ["logits"]),
        ]
    )
    manifest = bundle.manifest.model_copy(update={"release": release})
    faulty = replace(bundle, manifest=manifest, graph=model.SerializeToString())
    path.write_bytes(faulty.to_bytes(project.devices.signing_key()))
    return path


def failures(device, pictures):
    count = len(pictures)
    for picture in pictures:
        with suppress(ImageError):
            count -= bool(device.predict(picture))
    return count


def test_a_release_that_keeps_failing_gives_way_and_the_host_is_told(host, tmp_path):
    device = enrol(host, "gate")
    device.install(overflowing_in_the_dark(host, tmp_path / "2.edgecdl", 2))
    assert (
        failures(device, [b"no image"] * 9 + DARK[:1] + frames(1, 30)),
        device.status().release,
    ) == (10, 2)
    assert (failures(device, DARK), Device(device.state).status().release) == (4, 1)
    device.sync()
    problems = run_json("fleet", "--project", host.folder)[1]["problems"]
    assert ("rolled release 2 back" in problems[0], "overflows" in problems[1]) == (True, True)


def test_a_release_is_not_blamed_for_what_the_one_before_fails_on_too(host, tmp_path):
    device = enrol(host, "gate")
    for release in (2, 3):
        device.install(overflowing_in_the_dark(host, tmp_path / f"{release}.edgecdl", release))
    assert (failures(device, DARK), device.status().release) == (30, 3)


def test_a_release_that_fails_on_the_devices_own_samples_is_never_switched_to(host, tmp_path):
    feed(device := enrol(host, "gate"), DARK)
    with pytest.raises(BackendError, match=r"on (\d+) of \1 samples"):
        device.install(overflowing_in_the_dark(host, tmp_path / "2.edgecdl", 2))
    status = Device(device.state).status()
    assert (status.release, "release 2 failed here" in status.problems[0]) == (1, True)


def _end_in_the_model(state, killed):
    def fail(_):
        if killed:
            os._exit(9)
        raise BackendError("the GPU is lost")

    device = Device(state, "cpu")
    device.classifier.backend.run = fail
    with suppress(BackendError):
        device.predict(DARK[0])


@pytest.mark.parametrize(("killed", "runs_before", "release"), [(1, 0, 1), (0, 1, 1), (1, 2, 2)])
def test_a_release_that_ends_its_program_three_times_gives_way(
    host, tmp_path, killed, runs_before, release
):
    device = enrol(host, "gate")
    device.install(overflowing_in_the_dark(host, tmp_path / "2.edgecdl", 2))
    for _ in range(runs_before):
        feed(Device(device.state), frames(0, 10))
    for _ in range(3):
        assert Device(device.state).status().release == 2
        forking = multiprocessing.get_context("fork")
        (child := forking.Process(target=_end_in_the_model, args=[device.state, killed])).start()
        child.join()
    assert Device(device.state).status().release == release


def test_the_host_shows_how_many_answers_a_release_changed(host):
    labels = feed(device := enrol(host, "gate"), frames(0, 30))
    host.remove_class("rows")
    publish(host)
    device.sync()
    expected = {"main": {"changed": labels.count("rows"), "compared": 30}}
    assert run_json("device", "status", "--state", device.state)["changes"] == expected
    assert run_json("fleet", "--project", host.folder)[1]["changes"] == expected
    assert f"main: {labels.count('rows')} of 30" in run("fleet", "--project", host.folder).stdout
