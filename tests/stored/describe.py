"""All that a project, a device state, a bundle and a pack hold, as plain values."""

import json
from dataclasses import asdict, astuple

import numpy as np

from edgecdl import Project
from edgecdl.fleet import roster
from edgecdl.lifecycle import standing
from edgecdl.model.inference import logits_of
from edgecdl.store import states
from edgecdl.store.training import open_version
from edgecdl_runtime import Classifier, Device
from edgecdl_runtime.events.log import read_events
from edgecdl_runtime.system.files import sha256


def describe(root):
    project, pictures = Project(root / "project"), sorted(root.glob("images/*/*.png"))
    found = {
        "project": _project(project),
        "device": _device(Device(root / "device", "cpu"), pictures),
        "bundle": _model(Classifier(root / "model.edgecdl", "cpu"), pictures),
        "pack": _pack(project.devices.open_pack((root / "camera.pack").read_bytes(), "pack")),
    }
    return json.loads(json.dumps(found))


def _project(project):
    versions, inbox = project.versions, project.inbox
    whole = [number for number in versions.numbers() if not versions.is_pruned(number)]
    return {
        "settings": project.config.model_dump(),
        "backbone": versions.backbone.model_dump(),
        "pretrained": _weights(states.pretrained(versions)),
        "current": versions.current(),
        "history": [_round(entry) for entry in versions.history()],
        "versions": {number: _state(*open_version(project, number)) for number in whole},
        "library": _library(project),
        "releases": {n: _release(found) for n, found in project.releases.records.items().items()},
        "offers": [_offer(project, made) for made in standing(project.releases.publications())],
        "devices": list(map(asdict, roster(project))),
        "samples": [_short(sample.image) for sample in inbox.samples("camera", 1000)],
        "statistics": _statistics(inbox.statistics("camera")),
        "publications": [made.model_dump() for made in project.releases.publications()],
        "cycles": [record.model_dump() for record in project.cycles.newest(10).values()],
        "retired keys": [_short(bytes(key)) for key in project.devices.retired_keys()],
        "receipts": inbox.receipts("camera"),
        "set aside": list(map(asdict, inbox.set_aside_files())),
    }


def _offer(project, made):
    digest = sha256(project.releases.bundle(made.release).read_bytes())
    return {"release": made.release, "sha256": digest, "devices": made.devices}


def _release(found):
    return [found.version, found.precision, found.target, found.model, _digest(found.means)]


def _round(entry):
    made = entry.round.model_dump()
    made["config"] = _short(json.dumps(made["config"], sort_keys=True).encode())
    return [entry.parent, made, entry.guard_accuracy, getattr(entry, "reasons", None)]


def _library(project):
    items = list(project.catalogue())
    files = project.library.files([item.key for item in items if item.has_pixels])
    return {
        "images": {str(item.key): json.dumps(astuple(item)[1:12]) for item in items},
        "taught": [item.taught for item in items],
        "files": _short(b"".join(files)),
        "classes": list(map(asdict, project.classes())),
    }


def _state(state, sets):
    experts = {
        name: [part.images, _digest(part.labels, part.centres), _weights(part.task_vector)]
        for name, part in state.experts.items()
    }
    return {
        "classes": state.model.head.classes,
        "blocks": state.model.head.blocks,
        "logits": logits_of(state.model, sets.guard().images[:3]).tolist(),
        "best": {name: _digest(sorted(best.items())) for name, best in state.domains.items()},
        "experts": experts,
        "known": _known(*state.known(), state.unknown_above),
    }


def _device(device, pictures):
    status, enrolment = asdict(device.status()), device.enrolment
    return {
        "enrolment": [enrolment.exchange, _short(bytes(enrolment.signing_key()))],
        "settings": device.settings.model_dump(exclude={"schema_number"}),
        "status": {key: value for key, value in status.items() if key != "backend_reason"},
        "events": [event.model_dump() for event in read_events(device.state)],
        "model": _model(device.classifier, pictures),
    }


def _model(classifier, pictures):
    card = classifier.card
    return {
        "card": [card.version, card.classes, card.image_size, card.precision, card.target],
        "known": _known(card.gmm, card.covariance, card.unknown_above),
        "predictions": [list(classifier.predict(path).as_dict().values()) for path in pictures],
    }


def _pack(pack):
    manifest = pack.manifest
    return {
        "identity": [manifest.device, manifest.installation, manifest.counter],
        "condition": manifest.condition.model_dump(),
        "statistics": _statistics(manifest.statistics),
        "samples": [_short(sample.image) for sample in pack.samples],
        "origins": [[sample.camera, sample.visit] for sample in pack.samples],
    }


def _known(gmm, covariance, unknown_above):
    return [_gmm(gmm), _digest(covariance.directions, covariance.variances), unknown_above]


def _statistics(found):
    counts = [found.distinct.tolist(), found.blank, found.frozen, found.peak]
    return [_gmm(found.frames), _gmm(found.recent), *counts]


def _gmm(gmm):
    return [gmm.model[:12], _digest(gmm.counts, gmm.means, gmm.variances)]


def _weights(tensors):
    return _digest(*(tensors[name] for name in sorted(tensors)))


def _digest(*arrays):
    return _short(b"".join(np.asarray(array).tobytes() for array in arrays))


def _short(data):
    return sha256(data)[:12]
