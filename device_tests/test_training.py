"""Training on CUDA, against the same rounds on the CPU. Needs the `host` extra and a GPU."""

import pytest

torch = pytest.importorskip("torch", reason="training needs the host extra")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch sees no CUDA device")


@pytest.mark.parametrize("backbone", ["test_resnet", "test_vit"])
def test_rounds_on_cuda_score_as_those_on_the_cpu(tmp_path, backbone):
    from tests.support import configure, new_project, write_domain

    day = write_domain(tmp_path / "day", seed=1, per_class=60)
    dusk = write_domain(tmp_path / "dusk", seed=2, per_class=60, light=0.4)
    held_out = write_domain(tmp_path / "held-out", seed=3, per_class=100)
    accuracy = {}
    for device in ("cpu", "cuda"):
        project = configure(
            new_project(tmp_path / device, backbone), learn={"epochs": 12}, gate={"enabled": False}
        )
        for method in ("duct", "duct+"):
            made = project.learn(day, "day", method=method, device=device)
            assert made.round.device.startswith(device)
        for method in ("ldaucid", "ldaucid+"):
            project.adapt(dusk, "dusk", method=method, device=device)
        assert project.export(tmp_path / f"{device}.onnx").parity.agreement == 1
        accuracy[device] = project.evaluate(held_out, device=device).accuracy
    assert accuracy["cuda"] == pytest.approx(accuracy["cpu"], abs=0.1)
