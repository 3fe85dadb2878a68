import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from edgecdl_runtime import Device
from edgecdl_runtime.device.doctor import examine, judge_versions
from edgecdl_runtime.errors import InputError
from tests.support import program, run, run_json


def wrong(state, *options):
    result = run("device", "doctor", "--state", state, "--json", *options)
    found = {part["check"]: part["detail"] for part in json.loads(result.stdout) if not part["ok"]}
    assert result.exit_code == bool(found)
    return found


def test_the_doctor_names_each_fault_and_its_remedy(device, tmp_path):
    where = ("--state", device.state)
    assert "edgecdl device init" in wrong(tmp_path / "nowhere")["state"]
    run_json("device", "configure", "--exchange", tmp_path / "stick", *where)
    (device.state / "device.json").chmod(0o644)
    (device.state / "buffer.sqlite").write_bytes(b"damaged" * 100)
    bundle = (device.state / "bundles/1.edgecdl").rename(tmp_path / "1.edgecdl")
    found = wrong(device.state, "--backend", "cpu")
    assert "mount it" in found["exchange"]
    assert "chmod 600" in found["state"]
    assert "damaged" in found["buffer"]
    assert "device install" in found["backend"]

    (tmp_path / "stick").mkdir()
    (device.state / "device.json").chmod(0o600)
    (device.state / "buffer.damaged").unlink()
    device.install(bundle)
    assert wrong(device.state, "--backend", "cpu") == {}


@pytest.mark.parametrize(
    ("installed", "remedy"),
    [
        ({"onnxruntime": "1.20.0", "onnxruntime-gpu": "1.23.0"}, "uninstall both"),
        ({"tensorrt": "8.6.2"}, "JetPack"),
        ({"onnxruntime": "1.9.0"}, "upgrade"),
    ],
)
def test_versions_that_cannot_work_are_named(installed, remedy):
    with pytest.raises(InputError, match=remedy):
        judge_versions(installed)


def test_the_units_pass_systemds_check_whatever_the_folder_is_called(learnt, tmp_path):
    state = Device.init(tmp_path / 'a "b" 100% $HOME;\nUser=x', learnt / "camera.json").state
    run_json("device", "configure", "--source", "rtsp://me:secret@127.0.0.1/", "--state", state)
    units = run_json("device", "units", "--out", tmp_path / "units", "--state", state)["units"]
    command = [program("systemd-analyze"), "verify", *units]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (len(units), result.returncode, "edgecdl" in result.stderr) == (3, 0, False)
    text = next((tmp_path / "units").glob("edgecdl-run*")).read_text()
    assert r'/a \"b\" 100%% $$HOME;\nUser=x" "--backend"' in text
    assert "secret" not in text


def test_two_states_on_one_machine_have_units_of_other_names(learnt, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    names = []
    for folder in (".local/state/edgecdl", "a/state", "b/state"):
        state = Device.init(tmp_path / folder, learnt / "camera.json").state
        names += [
            Path(unit).name for unit in run_json("device", "units", "--state", state)["units"]
        ]
    assert (len(set(names)), names[1]) == (6, "edgecdl-sync.timer")


def test_a_package_that_the_venv_hides_is_not_the_one_reported(tmp_path, monkeypatch):
    (tmp_path / "numpy-1.21.5.dist-info").mkdir()
    (tmp_path / "numpy-1.21.5.dist-info/METADATA").write_text("Name: numpy\nVersion: 1.21.5\n")
    monkeypatch.setattr("sys.path", [*sys.path, str(tmp_path)])
    assert f"numpy {np.__version__}" in examine(tmp_path, "cpu")[0].detail
