"""Models and backends for the checks on real hardware.

Name your own bundles with `--model`. Without one, small ones are trained and exported
here, which needs the host extra.
"""

from functools import cache

import pytest

from edgecdl_runtime.backends.cuda import describe_gpu
from edgecdl_runtime.backends.tensorrt import describe_machine
from edgecdl_runtime.errors import EdgecdlError
from edgecdl_runtime.formats.bundle import Bundle

MADE_HERE = [
    f"{backbone}-{precision}"
    for backbone in ("test_resnet", "test_vit")
    for precision in ("fp32", "fp16", "int8")
]


def pytest_generate_tests(metafunc):
    if "model" in metafunc.fixturenames:
        given = metafunc.config.getoption("model")
        metafunc.parametrize("model", given or MADE_HERE, indirect=True, scope="session", ids=str)


@pytest.fixture(scope="session", params=["cpu", "cuda", "tensorrt"])
def backend(request):
    """Skip where the hardware or its library is absent; any other trouble is a failure."""
    if request.param == "tensorrt":
        try:
            describe_machine()
        except EdgecdlError as error:
            pytest.skip(f"no TensorRT: {error}")
        return request.param
    runtime = pytest.importorskip("onnxruntime", reason="no ONNX Runtime is installed")
    if request.param == "cuda":
        if "CUDAExecutionProvider" not in runtime.get_available_providers():
            pytest.skip("no CUDA backend: onnxruntime-gpu is not installed")
        try:
            describe_gpu()
        except EdgecdlError as error:
            pytest.skip(f"no CUDA backend: {error}")
    return request.param


@pytest.fixture(scope="session")
def export(tmp_path_factory):
    """Return a function that gives a small model's bundle, after so many rounds."""
    root = tmp_path_factory.mktemp("models")

    @cache
    def project(backbone):
        pytest.importorskip("torch", reason="name a --model, or install the host extra")
        from tests.support import configure, new_project, write_domain

        made = configure(new_project(root / backbone, backbone), gate={"enabled": False})
        for seed in (1, 2):
            made.learn(write_domain(root / f"{backbone}-{seed}", seed), "day")
        return made

    @cache
    def bundle(backbone, precision, target, rounds=1):
        path = root / f"{backbone}-{precision}-{target}-{rounds}.edgecdl"
        project(backbone).revert(rounds)
        return project(backbone).export(path, precision=precision, target=target).path

    return bundle


@pytest.fixture(scope="session")
def model(request, backend, export):
    """A bundle that `backend` is meant to run."""
    path = request.param
    if path in MADE_HERE:
        path = export(*path.split("-"), "cpu" if backend == "cpu" else "tensorrt")
    card = Bundle.from_bytes(path.read_bytes(), str(path)).manifest.card
    if card.precision == "int8" and backend not in ("cpu", card.target):
        pytest.skip(f"INT8 for {card.target} is not meant for {backend}")
    return path
