"""Devices and a host, through a folder and through a real S3 server."""

import json
import os
import shutil
import subprocess

import fsspec
import pytest
from nacl.signing import SigningKey

from edgecdl import Project
from edgecdl.fleet import collect, publish, roster
from edgecdl_runtime import Device
from edgecdl_runtime.errors import ExchangeError
from edgecdl_runtime.exchange import INDEX, Exchange
from edgecdl_runtime.formats.notices import Receipt
from tests.support import (
    configure,
    enrol,
    feed,
    frames,
    new_project,
    program,
    run,
    run_json,
    wait_until,
)
from tools.device.servers import free_port, is_listening


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    folder, keys = tmp_path_factory.mktemp("s3"), {"accessKey": "edgecdl", "secretKey": "for-tests"}
    identity = {
        "name": "edgecdl",
        "credentials": [keys],
        "actions": ["Admin", "Read", "Write", "List"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    ports = {
        f"-{part}.port{kind}": free_port()
        for part in ("master", "volume", "filer", "s3")
        for kind in ("", ".grpc")
    }
    command = [program("weed"), "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3"]
    command += ["-s3.config=s3.json", "-volume.max=50", "-master.volumeSizeLimitMB=16"]
    command += ["-volume.minFreeSpace=0", "-master.telemetry=false", "-s3.port.iceberg=0"]
    command += [f"{option}={port}" for option, port in ports.items()]
    settings = {
        "endpoint_url": f"http://127.0.0.1:{ports['-s3.port']}",
        "key": keys["accessKey"],
        "secret": keys["secretKey"],
    }
    with (
        subprocess.Popen(command, cwd=folder, stderr=subprocess.DEVNULL) as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        try:
            patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
            patch.setitem(fsspec.config.conf, "s3", settings)  # as FSSPEC_S3_* would set them
            wait_until(lambda: is_listening(ports["-s3.port"]) or server.poll())
            fsspec.filesystem("s3").mkdir("fleet")
            yield "s3://fleet"
        finally:
            server.kill()


@pytest.fixture(params=["folder", "s3"])
def anywhere(request, host, tmp_path):
    if request.param == "s3":
        location = f"{request.getfixturevalue('s3')}/{tmp_path.name}"
        (host.folder / "edgecdl.toml").write_text(f'exchange = "{location}"')
    publish(host := Project(host.folder))
    return host


def send(device, seed, count=10):
    feed(device, frames(seed, count))
    return device.sync()


def counted(project, name):
    """Return the samples and the frames that the host has of a device."""
    return len(project.inbox.samples(name, 1000)), project.inbox.statistics(name).count


def test_each_sample_counts_once_however_its_pack_travels(anywhere):
    host = anywhere
    device, exchange = enrol(host, "gate"), host.exchange()
    for seed in range(4):
        send(device, seed)
    first, second, third, fourth = paths = exchange.list("packs")
    data = {path: exchange.read(path, 2**20) for path in paths}
    exchange.write("packs/a copy.pack", data[fourth])  # duplicated, and out of order
    exchange.write(second, data[second][:500])  # half-copied
    exchange.remove(third)  # lost
    found = collect(host)
    assert (found.duplicates, len(found.set_aside), counted(host, "gate")) == (1, 1, (20, 20))
    assert exchange.read("set-aside/1.pack", 2**20) == data[second][:500]

    assert device.sync().samples == 20
    exchange.write(first, data[first])  # replayed
    collect(host)
    assert counted(host, "gate") == (40, 40)
    assert (device.sync().samples, device.status().buffer_samples) == (0, 0)


def test_a_tampered_bundle_is_refused_and_the_next_publish_mends_it(anywhere):
    host = anywhere
    device = enrol(host, "gate", sync=False)
    host.exchange().write("bundles/1.edgecdl", b"other weights")
    result = run("device", "sync", "--state", device.state)
    assert (result.exit_code, "altered" in result.stderr) == (1, True)
    assert "altered" in run_json("fleet", "--project", host.folder)[1]["problems"][0]
    assert publish(host).release == device.sync().installed == 1


@pytest.mark.parametrize("from_an_image", [False, True])
@pytest.mark.parametrize("collected", [False, True])
def test_a_reflashed_device_loses_nothing(host, tmp_path, from_an_image, collected):
    device = enrol(host, "gate")
    send(device, 0)
    shutil.copytree(device.state, tmp_path / "image")
    send(device, 1)
    if collected:
        collect(host)
    enrolment = host.folder.with_name("gate.json")
    reborn = (
        Device(tmp_path / "image") if from_an_image else Device.init(tmp_path / "new", enrolment)
    )
    reborn.sync()
    send(reborn, 2)
    collect(host)
    assert counted(host, "gate") == (30, 30)


def test_many_syncs_between_collections_clog_nothing(host):
    device = enrol(host, "gate")
    for turn in range(90):
        send(device, turn, count=1 if turn < 20 else 0)
    assert len(host.exchange().list("packs")) == 17
    collect(host)
    device.sync()
    collect(host)
    assert counted(host, "gate") == (20, 20)


def test_samples_still_sync_after_a_pack_by_hand_that_was_lost(host, tmp_path):
    feed(device := enrol(host, "gate"), frames(0, 10))
    device.pack(tmp_path / "lost.pack")
    send(device, 1)
    collect(host)
    assert counted(host, "gate") == (20, 20)


def test_a_camera_with_one_visitor_is_not_broken(host):
    device, (empty, *visitors) = enrol(host, "gate"), frames(0, 4)
    for visitor in visitors:
        feed(device, [empty] * 50 + [visitor] + [empty] * 50)
        device.sync()
    assert (collect(host).flagged, counted(host, "gate")) == ({}, (4, 303))


def test_only_the_hosts_own_receipt_makes_a_device_forget(host):
    device, exchange = enrol(host, "gate"), host.exchange()
    send(device, 0)
    names = [path.split("/")[2].removesuffix(".pack") for path in exchange.list("packs")]
    for name, key in (("gate", SigningKey.generate()), ("other", host.devices.signing_key())):
        exchange.write("receipts/gate.receipt", Receipt(device=name, packs=names).to_bytes(key))
        device.sync()
        assert device.status().buffer_samples == 10


def test_strangers_and_revoked_devices_are_set_aside_and_stop_nothing(host, tmp_path):
    kept, stolen = enrol(host, "kept"), enrol(host, "stolen")
    send(stolen, 0)
    collect(host)
    assert run_json("revoke", "stolen", "--project", host.folder)["withdrawn"] == 10
    send(stolen, 1)
    send(kept, 2)
    stranger = enrol(new_project(tmp_path / "other"), "stranger", sync=False)
    packs = host.folder / "exchange/packs"
    stranger.pack(packs / "stranger.pack")
    (packs / os.fsdecode(b"\xff[*]\x1b.pack")).write_bytes(b"")
    os.mkfifo(packs / "pipe.pack")
    with (packs / "huge.pack").open("wb") as file:
        file.truncate(2**40)
    reasons = run_json("cycle", "--project", host.folder)["collected"]["set_aside"]
    for cause in ("revoked", "another project", "is not a pack", "at most"):
        assert sum(cause in reason for reason in reasons) == 1
    assert "".join(reasons).isprintable()
    assert {row.device: row.waiting_samples for row in roster(host)}["kept"] == 10
    assert host.inbox.samples("stolen", 100) == []


def test_a_release_goes_to_a_few_first_and_never_back_to_one_that_rejected_it(host, dusk):
    first, other = enrol(host, "first"), enrol(host, "other")
    host.learn(dusk, "dusk", device="cpu")
    assert run_json("publish", "--to", "first", "--project", host.folder)["release"] == 2
    assert (first.sync().installed, other.sync().installed) == (2, None)
    first.rollback()
    assert publish(host).release == 2
    assert (first.sync().installed, other.sync().installed) == (None, 2)

    host.revert(1)
    publish(host)
    assert (first.sync().installed, other.sync().installed) == (3, 3)
    assert other.status().version == 1


def test_a_bundle_that_rots_after_a_rollback_is_fetched_again_and_no_other(host):
    device, exchange = enrol(host, "gate"), host.exchange()
    publish(configure(host, publish={"precision": "fp16", "target": "cpu"}))
    device.sync()
    device.rollback()
    (device.state / "bundles/1.edgecdl").write_bytes(b"rotten")
    first, rejected = (host.releases.bundle(number).read_bytes() for number in (1, 2))
    exchange.write("bundles/1.edgecdl", rejected)
    assert "no longer has it" in Device(device.state).sync().problems[0]
    exchange.write("bundles/1.edgecdl", first)
    assert [Device(device.state).sync().installed for _ in range(2)] == [1, None]


def test_a_restored_host_continues_above_the_exchange_and_ignores_junk(host, tmp_path):
    device = enrol(host, "gate")
    shutil.copytree(host.store, tmp_path / "backup")
    assert publish(configure(host, publish={"precision": "fp16", "target": "cpu"})).release == 2
    shutil.rmtree(host.store)
    shutil.copytree(tmp_path / "backup", host.store)
    run_json("cycle", "--project", host.folder)
    assert device.sync().installed == 2
    host.exchange().remove(INDEX)
    host.exchange().write("bundles/999.edgecdl", b"junk")
    assert publish(host).release == device.sync().installed == 3

    shutil.rmtree(host.folder / "exchange")  # and if the exchange was lost too
    shutil.rmtree(host.store)
    shutil.copytree(tmp_path / "backup", host.store)
    host.exchange()
    device.sync()
    collect(host)
    assert publish(host).release == device.sync().installed == 4


def test_pruning_spares_what_a_device_runs(project, dusk):
    limits = {"memory": {"versions": 1}, "publish": {"bundles": 1}, "gate": {"enabled": False}}
    host = configure(project, **limits)
    for version in range(2, 7):
        host.learn(dusk, "dusk", device="cpu", epochs=1)
        if version in (2, 3, 4, 5):
            publish(host)
        if version == 2:
            enrol(host, "offline")
            collect(host)
    assert [n for n in host.versions.numbers() if host.versions.is_pruned(n)] == [3]
    assert host.exchange().list("bundles") == ["bundles/1.edgecdl", "bundles/4.edgecdl"]


def test_a_stick_that_is_not_plugged_in_costs_nothing(host, tmp_path):
    device = enrol(host, "gate")
    feed(device, frames(0, 10))
    result = run("device", "sync", "--exchange", tmp_path / "stick", "--state", device.state)
    assert (result.exit_code, (tmp_path / "stick").exists()) == (1, False)
    assert device.sync().samples == 10
    (host.folder / "edgecdl.toml").write_text(f'exchange = "{tmp_path / "stick"}"')
    result = run("publish", "--project", host.folder)
    assert (result.exit_code, (tmp_path / "stick").exists()) == (1, False)


def test_an_exchanges_password_is_in_no_error():
    with pytest.raises(ExchangeError) as caught:
        Exchange(f"ftp://me:hunter2@127.0.0.1:{free_port()}/fleet").list("packs")
    assert "hunter2" not in str(caught.value)


def test_a_device_removes_the_packs_that_the_host_is_not_allowed_to(host, monkeypatch):
    def refuse(*_):
        raise ExchangeError("permission denied")

    device = enrol(host, "gate")
    for seed in range(3):
        send(device, seed)
        with monkeypatch.context() as patch:
            patch.setattr(Exchange, "remove", refuse)
            collect(host)
    assert (len(host.exchange().list("packs")), counted(host, "gate")) == (1, (30, 30))


def test_what_is_written_to_a_folder_gets_its_permissions_whatever_the_umask(tmp_path):
    tmp_path.chmod(0o2770)
    before = os.umask(0o077)
    try:
        Exchange(str(tmp_path)).write("packs/gate/1.pack", b"")
    finally:
        os.umask(before)
    modes = [path.stat().st_mode & 0o7777 for path in sorted(tmp_path.rglob("*"))]
    assert modes == [0o2770, 0o2770, 0o660]
