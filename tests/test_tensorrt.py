"""The engine runner with no GPU: on a stand-in driver, with ONNX Runtime for the kernels."""

import ctypes
import gc
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from edgecdl_runtime import Classifier
from edgecdl_runtime.backends import cuda, engines, tensorrt
from edgecdl_runtime.backends.onnxruntime import OnnxRuntime
from edgecdl_runtime.errors import BackendError
from edgecdl_runtime.formats.bundle import Bundle
from tests.support import SIZE, program


@pytest.fixture(scope="module")
def bundle(learnt):
    return Bundle.from_bytes((learnt / "model.edgecdl").read_bytes(), "bundle")


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    headers = list(Path(sysconfig.get_path("purelib"), "nvidia").glob("*/include/cuda.h"))
    if not headers:
        pytest.skip("cuda.h comes with a CUDA build of torch")
    code, built = Path(__file__).with_name("cuda_driver.c"), tmp_path_factory.mktemp("cuda") / "so"
    options = ["-shared", "-fPIC", "-I", headers[0].parent]
    subprocess.run([program("gcc"), *options, code, "-o", built], check=True)
    return ctypes.CDLL(built)


@pytest.fixture
def driver(library, monkeypatch):
    monkeypatch.setattr(cuda, "_driver", lambda: library)
    monkeypatch.setattr(tensorrt, "describe_gpu", lambda: "a stand-in")
    yield library
    gc.collect()
    cuda._primary_context.cache_clear()
    tensorrt._logger.cache_clear()


def counter(driver, name):
    return ctypes.c_int.in_dll(driver, name).value


class Engine:
    """An ONNX graph, behind the calls of TensorRT's engine and of its context."""

    num_io_tensors = 3

    def __init__(self, graph, driver):
        self.backend, self.driver = OnnxRuntime(graph, threads=1), driver
        self.addresses, self.callbacks, self.can_be_captured = {}, [], True
        image = np.zeros((1, SIZE, SIZE, 3), np.uint8)
        tensors = [image, *self.backend.run(image)]
        self.shapes = dict(
            zip(["image", "logits", "embedding"], map(np.shape, tensors), strict=True)
        )

    def get_tensor_name(self, index):
        return list(self.shapes)[index]

    def get_tensor_shape(self, name):
        return (-1, *self.shapes[name][1:])

    def create_execution_context(self):
        return self

    def set_tensor_address(self, name, address):
        self.addresses[name] = address
        return True

    def set_input_shape(self, _, shape):
        self.shape = shape
        return shape[0] <= engines.MAX_BATCH

    def execute_async_v3(self, stream):
        shape, stream = self.shape, ctypes.c_void_p(stream)  # a graph keeps the shape that it saw

        def work(_):
            pixels = ctypes.string_at(self.addresses["image"], int(np.prod(shape)))
            outputs = self.backend.run(np.frombuffer(pixels, np.uint8).reshape(shape))
            for name, output in zip(["logits", "embedding"], outputs, strict=True):
                ctypes.memmove(self.addresses[name], output.ctypes.data, output.nbytes)

        if not self.can_be_captured and self.driver.cuStreamSynchronize(stream):
            return False
        self.callbacks.append(ctypes.CFUNCTYPE(None, ctypes.c_void_p)(work))
        return not self.driver.cuLaunchHostFunc(stream, self.callbacks[-1], None)


@pytest.fixture
def module(driver, monkeypatch):
    def runtime(_):
        return SimpleNamespace(deserialize_cuda_engine=module.load)

    module = SimpleNamespace(__version__="10.3", ILogger=object, Runtime=runtime)
    module.load = lambda data: Engine(data, driver)
    monkeypatch.setitem(sys.modules, "tensorrt", module)
    return module


@pytest.mark.parametrize("can_be_captured", [True, False])
def test_any_run_of_batches_gives_the_cpus_outputs(bundle, module, driver, can_be_captured):
    held, launches = counter(driver, "held"), counter(driver, "launches")
    backend, cpu = tensorrt.TensorRT(bundle.graph), OnnxRuntime(bundle.graph)
    backend._context.can_be_captured = can_be_captured
    random = np.random.default_rng(0)
    batches = [random.integers(256, size=(n, SIZE, SIZE, 3), dtype=np.uint8) for n in (1, 1, 1, 8)]
    batches += [np.concatenate(batches)[::-1], *batches]
    outputs = list(map(backend.run, batches))
    assert counter(driver, "launches") - launches == 4 * can_be_captured
    with ThreadPoolExecutor(4) as pool:
        outputs += pool.map(backend.run, batches)
    for batch, found in zip(2 * batches, outputs, strict=True):
        np.testing.assert_allclose(np.hstack(found), np.hstack(cpu.run(batch)), atol=1e-4)
    with pytest.raises(BackendError, match="another image size"):
        backend.run(batches[0][:, :1])
    gc.collect()  # of that error
    del backend
    assert counter(driver, "held") == held


@pytest.fixture
def builds(bundle, monkeypatch):
    """The timings that each build was given. Its engine is the graph itself."""
    given = []

    def build(graph, _, timings):
        given.append(timings)
        return graph, b"timings"

    monkeypatch.setattr(engines, "_build_apart", build)
    return given


def wrong(engine):
    run = engine.backend.run
    engine.backend = SimpleNamespace(run=lambda images: [-part for part in run(images)])
    return engine


@pytest.mark.parametrize(("spoil", "cause"), [(wrong, "its probes"), (lambda _: None, "load")])
def test_an_engine_that_goes_bad_is_rebuilt_three_times(
    bundle, module, builds, tmp_path, spoil, cause
):
    def start(backend="auto"):
        return Classifier(bundle, backend, cache=tmp_path)

    start("tensorrt"), start("tensorrt")
    assert builds == [b""]
    load = module.load
    module.load = lambda data: spoil(load(data))
    for _ in range(5):
        assert (classifier := start()).backend.name == "cpu"
    assert builds == [b"", b"timings", b"", b""]
    assert cause in classifier.backend_reason
    assert "3 times" in classifier.backend_reason
    assert len(list(tmp_path.glob("*.engine"))) == 1
    with pytest.raises(BackendError, match=cause):
        start("tensorrt")
    assert len(builds) == 5


def test_a_rebuild_mends_an_engine_that_fails_its_probes(bundle, module, builds, tmp_path):
    Classifier(bundle, "tensorrt", cache=tmp_path)
    load = module.load
    module.load = lambda data: wrong(load(data)) if len(builds) == 1 else load(data)
    assert Classifier(bundle, "tensorrt", cache=tmp_path).backend.name == "tensorrt"
    assert len(builds) == 2


def test_engines_that_pass_only_when_they_are_new_are_not_built_for_ever(
    bundle, module, builds, tmp_path
):
    load = module.load
    for _ in range(6):
        before = len(builds)
        module.load = lambda data, before=before: load(data) if len(builds) > before else None
        reason = Classifier(bundle, cache=tmp_path).backend_reason
    assert (len(builds), "3 times" in reason) == (1 + 3, True)


def test_the_error_is_tensorrts_own(driver, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt", pytest.importorskip("tensorrt_rtx"))
    with pytest.raises(BackendError, match=r"cannot load the engine .*deserializeCudaEngine"):
        tensorrt.TensorRT(b"junk" * 100)
