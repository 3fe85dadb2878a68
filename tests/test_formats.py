"""Whatever bytes a reader is given, it returns what was signed or raises `FormatError`."""

import io
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from nacl.public import SealedBox
from nacl.signing import SigningKey

from edgecdl_runtime.errors import FormatError
from edgecdl_runtime.formats.archive import MANIFEST, public_key, read_archive, write_archive
from edgecdl_runtime.formats.bundle import Bundle
from edgecdl_runtime.formats.enrolment import Enrolment
from edgecdl_runtime.formats.pack import MAGIC, Condition, Pack, PackManifest, Sample
from tests.support import statistics_of

PROJECT, DEVICE = SigningKey(b"p" * 32), SigningKey(b"d" * 32)
ENROLMENT = Enrolment(
    device="camera", secret_key=bytes(DEVICE).hex(), project_key=public_key(PROJECT), exchange=""
)
PACK = Pack(
    PackManifest(
        device="camera",
        installation="0" * 16,
        counter=1,
        condition=Condition(release=1, rejected=None, backend="cpu", problems=[]),
        statistics=statistics_of(np.eye(3), [0, 1, 2]),
    ),
    [Sample(b"one"), Sample(b"two", "north", "0123456789abcdef")],
)

edits = st.lists(
    st.tuples(st.floats(0, 1), st.integers(0, 4), st.binary(max_size=4)), min_size=1, max_size=3
)


def edited(data, changes):
    for share, length, new in changes:
        at = int(share * len(data))
        data = data[:at] + new + data[at + length :]
    return data


def open_pack(data):
    return Pack.from_bytes(data, "pack", [PROJECT], {"camera": public_key(DEVICE)}.get)


def sealed(archive):
    return MAGIC + SealedBox(PROJECT.verify_key.to_curve25519_public_key()).encrypt(archive)


def outcome(read):
    try:
        return read()
    except FormatError:
        return None


@settings(max_examples=400)
@given(edits)
def test_an_edited_archive_is_refused_or_unchanged(changes):
    members = {MANIFEST: b"{}", "model.onnx": b"weights"}
    found = outcome(lambda: read_archive(edited(write_archive(members, PROJECT), changes), "it"))
    assert found is None or (found.members, found.signer) == (members, public_key(PROJECT))


@given(edits)
def test_so_is_an_edited_bundle(learnt, changes):
    data = (learnt / "model.edgecdl").read_bytes()
    found = outcome(lambda: Bundle.from_bytes(edited(data, changes), "it"))
    assert found is None or found.graph == Bundle.from_bytes(data, "it").graph


@given(edits)
def test_so_is_an_edited_pack(changes):
    found = outcome(lambda: open_pack(edited(PACK.to_bytes(ENROLMENT), changes)))
    assert found is None or found.samples == PACK.samples


@settings(max_examples=400)
@given(edits)
def test_a_broken_device_cannot_sign_statistics_that_break_their_reader(changes):
    archive = write_archive({MANIFEST: edited(PACK.manifest.to_json(), changes)}, DEVICE)
    found = outcome(lambda: open_pack(sealed(archive)))
    if found and (statistics := found.manifest.statistics):
        assert statistics.after(statistics).count == 2 * statistics.count


def test_a_pack_keeps_each_samples_camera_and_visit():
    assert open_pack(PACK.to_bytes(ENROLMENT)).samples == PACK.samples


def test_a_member_that_names_a_path_is_only_a_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    members = {MANIFEST: PACK.manifest.to_json(), "samples/../escaped": b"x"}
    assert open_pack(sealed(write_archive(members, DEVICE))).samples == [Sample(b"x")]
    assert not list(tmp_path.iterdir())


def test_an_archive_that_would_expand_is_refused_though_it_is_signed():
    signed, bomb = write_archive({MANIFEST: bytes(10**7)}, PROJECT), io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(signed)) as source, zipfile.ZipFile(bomb, "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name), zipfile.ZIP_DEFLATED)
    with pytest.raises(FormatError, match="damaged"):
        read_archive(bomb.getvalue(), "it")


@given(st.integers(0, 2**32), st.lists(st.integers(0, 60), max_size=5))
def test_statistics_are_the_same_however_the_frames_are_cut_up(seed, cuts):
    random = np.random.default_rng(seed)
    embeddings, labels, whole = random.normal(size=(60, 4)), random.integers(3, size=60), None
    for part in np.split(np.arange(60), sorted(cuts)):
        whole = statistics_of(embeddings[part], labels[part]).after(whole)
    expected = statistics_of(embeddings, labels)
    np.testing.assert_array_equal(whole.distinct, expected.distinct)
    np.testing.assert_allclose(whole.frames.means, expected.frames.means, atol=1e-12)
    np.testing.assert_allclose(whole.frames.variances, expected.frames.variances, atol=1e-12)
