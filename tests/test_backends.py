import os
import subprocess
import sys
import time
from dataclasses import replace

import pytest

from edgecdl_runtime import Classifier, EdgecdlError, ImageError
from edgecdl_runtime.backends.choice import choose
from edgecdl_runtime.backends.tensorrt import describe_machine
from edgecdl_runtime.errors import BackendError
from edgecdl_runtime.formats.bundle import Bundle
from tests.support import frames, other_runtime, run, run_json


@pytest.fixture
def no_gpu():
    try:
        describe_machine()
    except BackendError:
        return
    pytest.skip("this machine has a GPU")


@pytest.fixture(scope="module")
def bundle(learnt):
    return Bundle.from_bytes((learnt / "model.edgecdl").read_bytes(), "bundle")


class Altered:
    """The real CPU backend, made slow or wrong."""

    def __init__(self, backend, name, delay=0.0, factor=1.0):
        self.name, self.backend, self.delay, self.factor = name, backend, delay, factor

    def run(self, images):
        time.sleep(self.delay)
        return tuple(self.factor * part for part in self.backend.run(images))


@pytest.mark.parametrize("factor", [-1, float("nan")])
def test_auto_takes_the_fastest_that_passes_the_probes(bundle, factor):
    classifier = Classifier(bundle, "cpu")
    backends = [
        Altered(classifier.backend, "wrong", factor=factor),
        Altered(classifier.backend, "slow", delay=0.1),
        Altered(classifier.backend, "quick"),
    ]
    choice = choose({found.name: lambda found=found: found for found in backends}, classifier.card)
    assert choice.backend.name == "quick"
    assert "wrong: it fails its probes" in choice.reason


@pytest.mark.parametrize("backend", ["cuda", "tensorrt"])
def test_a_backend_asked_for_by_name_never_becomes_the_cpu(no_gpu, learnt, day, backend):
    result = run("predict", learnt / "model.edgecdl", day, "--backend", backend)
    assert (result.exit_code, result.stdout) == (1, "")
    assert f"cannot run on {backend}" in result.stderr


@pytest.mark.parametrize("name", ["model.edgecdl", "model.onnx"])
def test_nor_does_it_with_onnxruntime_gpu_which_lists_cuda_anyway(no_gpu, learnt, day, name):
    def python(*arguments):
        environment = os.environ | other_runtime("gpu")
        command = [sys.executable, *map(str, arguments)]
        return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)

    listed = python("-c", "import onnxruntime; print(onnxruntime.get_available_providers())")
    assert "CUDAExecutionProvider" in listed.stdout
    predict = ("-m", "edgecdl", "predict", learnt / name, day / "rows/0.png")
    named, auto = python(*predict, "--backend", "cuda"), python(*predict)
    assert (named.returncode, named.stdout) == (1, "")
    assert "cannot run on cuda" in named.stderr
    assert [line.split("\t")[1] for line in auto.stdout.splitlines()] == ["rows"]
    assert "backend cpu: " in auto.stderr


def test_an_engine_is_refused_at_once_with_no_gpu(no_gpu, project, tmp_path):
    result = run("export", "-o", tmp_path / "m.engine", "--project", project.folder)
    assert result.exit_code == 1
    assert "the device builds its own" in result.stderr
    assert not list(tmp_path.glob("m.engine*"))


def test_an_engine_is_found_again_only_for_the_same_weights_and_machine(bundle, engines):
    graph, card = bundle.graph, bundle.manifest.card
    assert engines.find(graph, card) is None
    engine, _ = engines.build(graph, card, len)
    assert engines.find(graph, card) == engine
    middle = len(graph) // 2  # among the weights
    retrained = graph[:middle] + bytes([graph[middle] ^ 1]) + graph[middle + 1 :]
    assert engines.find(retrained, card) is None
    assert replace(engines, machine="a newer JetPack").find(graph, card) is None
    (timing,) = engines.folder.glob("*.timing")
    for number in range(2, 7):
        (engines.folder / f"{number:06}-other.engine").touch()
    engines.build(retrained, card, len)
    assert len(list(engines.folder.glob("*.engine"))) == 4
    assert engines.find(retrained, card) not in (None, engine)
    assert list(engines.folder.glob("*.timing")) == [timing]


def test_a_failed_build_names_its_cause_and_leaves_no_engine(bundle, engines):
    with pytest.raises(BackendError, match=r"cannot build the engine .*(?i:pars|deserial)"):
        engines.build(bundle.graph[:1000], bundle.manifest.card, len)
    assert not list(engines.folder.glob("*.engine"))
    assert len(engines.failures(bundle.graph[:1000], bundle.manifest.card)) == 1
    assert engines.failures(bundle.graph, bundle.manifest.card) == []


def test_onnx_runtime_reports_to_nobody(learnt, tmp_path):
    environment = {"HOME": str(tmp_path), "PATH": os.environ["PATH"]}
    program = "import sys, edgecdl_runtime as r; r.Classifier(sys.argv[1], 'cpu')"
    subprocess.run(
        [sys.executable, "-c", program, learnt / "model.onnx"], env=environment, check=True
    )
    assert not list(tmp_path.iterdir())  # its telemetry would keep an identifier there


def test_many_pictures_get_the_answers_of_one_at_a_time_in_order(bundle, day):
    classifier, paths = Classifier(bundle), sorted(day.rglob("*.png"))
    results = list(classifier.predict_all([*paths[:40], b"junk", *paths[40:]]))
    assert isinstance(results.pop(40), ImageError)
    assert results == [classifier.predict(path) for path in paths]
    with pytest.raises(EdgecdlError, match="one image"):
        list(classifier.predict_all(frames(0, 1)[0]))


def test_bench_reports_every_stage(learnt):
    result = run_json("bench", learnt / "model.edgecdl", "--seconds", 0.1, "--backend", "cpu")
    assert (result["backend"], result["precision"]) == ("cpu", "fp32")
    assert list(result["latency_ms"]) == ["decode", "inference", "label", "total"]
    assert all(0 < stage["p50"] <= stage["p99"] for stage in result["latency_ms"].values())
    assert (
        min(result[key] for key in ("images_per_second", "startup_seconds", "peak_memory_mb")) > 0
    )


OPENVINO = """
import multiprocessing, sys
from edgecdl_runtime import Classifier

model, *paths = sys.argv[1:]
cpu, many = Classifier(model, "cpu"), Classifier.for_many(model, "openvino")
for path, found in zip(paths, many.predict_all(paths), strict=True):
    assert abs(found.embedding - cpu.predict(path).embedding).max() < 1e-4
assert len(many.predict_regions(paths[0], 11 * [(0, 0, 20, 20)])) == 11
child = multiprocessing.get_context("fork").Process(target=Classifier, args=[model], daemon=True)
child.start()
child.join(60)
print(child.exitcode, Classifier(model).backend_reason)
"""


def test_openvino_agrees_with_the_cpu_works_after_a_fork_and_reports_to_nobody(
    learnt, day, tmp_path
):
    environment = {"HOME": str(tmp_path), "PATH": os.environ["PATH"], **other_runtime("openvino")}
    command = [sys.executable, "-c", OPENVINO, learnt / "model.edgecdl", *day.rglob("*.png")]
    told = subprocess.check_output(command, env=environment, text=True)
    assert told.startswith("0 the fastest to pass the probes (openvino ")
    assert not list(tmp_path.iterdir())  # its telemetry would keep an identifier there
