"""Each backend that this machine has, on each model."""

import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from edgecdl_runtime import Classifier
from edgecdl_runtime.bench import sample_frame
from edgecdl_runtime.formats.bundle import Bundle


@pytest.fixture(scope="session")
def engines(tmp_path_factory):
    return tmp_path_factory.mktemp("engines")


@pytest.fixture
def classifier(model, backend, engines):
    return Classifier(model, backend, cache=engines)


def test_the_probes_hold_in_any_batch_and_from_several_threads(classifier, backend):
    assert classifier.backend.name == backend
    probes = classifier.card.probes
    images = probes.images(classifier.card.image_size)
    orders = [np.arange(count)[::-1] % len(images) for count in (1, 2, 8, 19)]
    with ThreadPoolExecutor(len(orders)) as pool:
        outputs = list(pool.map(lambda order: classifier.backend.run(images[order]), orders))
    for order, (_, embeddings) in zip(orders, outputs, strict=True):
        distances = np.linalg.norm(embeddings - probes.embeddings[order], axis=1)
        assert distances.max() <= probes.tolerance


def test_an_update_of_the_weights_alone_changes_the_output(request, backend, export, engines):
    given = request.config.getoption("model")
    paths = given or [export("test_resnet", "fp32", "cpu", rounds) for rounds in (1, 2)]
    cards = {path: Bundle.from_bytes(path.read_bytes(), str(path)).manifest.card for path in paths}
    pairs = [
        (old, new)
        for old, first in cards.items()
        for new, second in cards.items()
        if first.version < second.version and first.precision == second.precision != "int8"
    ]
    if not pairs:
        pytest.skip("name two versions of one project, both fp32 or both fp16, with --model")
    old, new = (Classifier(path, backend, cache=engines) for path in pairs[0])
    images = new.card.probes.images(new.card.image_size)
    (_, before), (_, after) = old.backend.run(images), new.backend.run(images)
    expected = new.card.probes.embeddings
    assert np.linalg.norm(after - expected) < np.linalg.norm(before - expected) / 2


def resident_mb():
    return int(re.findall(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def test_a_sustained_run_keeps_its_answer_and_its_memory(request, classifier, capsys):
    """Latency is printed, not judged: compare the last tenth with the first, to see throttling."""
    frame = sample_frame()
    first = classifier.predict(frame)
    times, memory, end = [], [], time.monotonic() + request.config.getoption("seconds")
    while time.monotonic() < end or len(times) < 20:
        started = time.perf_counter()
        found = classifier.predict(frame)
        times.append(1000 * (time.perf_counter() - started))
        memory.append(resident_mb())
        assert found.confidence == pytest.approx(first.confidence, abs=1e-3)
    tenth = len(times) // 10
    with capsys.disabled():
        print(
            f"\n{request.node.callspec.id}: p50 {np.median(times[:tenth]):.1f} ms at first and "
            f"{np.median(times[-tenth:]):.1f} at last, p99 {np.quantile(times, 0.99):.1f}; "
            f"{memory[-1]:.0f} MB"
        )
    assert memory[-1] - memory[len(memory) // 2] < 50
