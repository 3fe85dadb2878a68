import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from edgecdl_runtime.device.buffer import Buffer, Limits, Sample
from edgecdl_runtime.gmm import Gmm


def add(buffer, samples, model="m"):
    count = len(samples)
    buffer.add(samples, Gmm.fit(model, np.ones((count, 2)), np.zeros(count, int), 1))


samples = st.builds(Sample, st.sampled_from("abc"), st.binary(min_size=1, max_size=40))


@settings(max_examples=20)
@given(st.lists(st.lists(samples, max_size=12), max_size=4))
def test_the_buffer_keeps_within_its_limits_and_counts_every_frame(batches):
    with tempfile.TemporaryDirectory() as folder:
        buffer = Buffer(Path(folder) / "buffer", Limits(samples=8, bytes=100))
        for batch in batches:
            add(buffer, batch)
            assert buffer.contents().samples <= 8
            assert buffer.contents().bytes <= 100
        assert buffer.contents().frames == sum(map(len, batches))


def test_a_flood_of_one_class_does_not_push_out_a_rare_one(tmp_path):
    buffer = Buffer(tmp_path / "buffer", Limits(samples=10))
    add(buffer, [Sample("rare", b"r%d" % number) for number in range(3)])
    add(buffer, [Sample("belt", b"b%d" % number) for number in range(200)])
    assert Counter(image[:1] for image in buffer.take()[1]) == {b"r": 3, b"b": 7}


def test_packed_samples_give_way_to_new_ones(tmp_path):
    buffer = Buffer(tmp_path / "buffer", Limits(samples=4))
    add(buffer, [Sample("a", b"old%d" % number) for number in range(4)])
    buffer.mark_packed(buffer.take()[1])
    add(buffer, [Sample("a", b"new%d" % number) for number in range(3)])
    assert Counter(image[:3] for image in buffer.take()[1]) == {b"new": 3, b"old": 1}


def test_a_new_model_restarts_the_statistics_and_keeps_the_samples(tmp_path):
    buffer = Buffer(tmp_path / "buffer")
    add(buffer, [Sample("a", b"1"), Sample("a", b"2")], model="old")
    add(buffer, [Sample("a", b"3")], model="new")
    contents = buffer.contents()
    assert (contents.statistics.model, contents.statistics.counts.sum()) == ("new", 1)
    assert contents.samples == 3
