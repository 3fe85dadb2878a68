"""A version's state, to and from its objects."""

from collections.abc import Mapping

import safetensors.torch
import torch
from torch import Tensor

from edgecdl.methods.jobs import Expert
from edgecdl.model.backbone import Weights
from edgecdl.model.head import Head
from edgecdl.model.student import Model
from edgecdl.rounds.history import Contents
from edgecdl.rounds.state import Best, State
from edgecdl.store.versions import Versions

_VECTOR = "task_vector."


def pretrained(versions: Versions) -> Weights:
    return safetensors.torch.load(versions.objects.get(versions.origin.pretrained))


def load(versions: Versions, number: int | None) -> State:
    """Return a version's state; for None, the state before any round."""
    if number is None:
        return State(Model(versions.backbone, pretrained(versions)))
    contents, get = versions.whole(number).contents, versions.objects.get

    def tensors(key: str) -> dict[str, Tensor]:
        return safetensors.torch.load(get(key))

    head = Head(versions.backbone.width, contents.classes, contents.blocks)
    head.load_state_dict(tensors(contents.head))
    head.temperature = contents.temperature
    gmm, covariance = versions.known(number)
    return State(
        model=Model(versions.backbone, tensors(contents.backbone), head),
        domains={name: _to_best(tensors(key)) for name, key in contents.domains.items()},
        experts={name: _to_expert(tensors(key)) for name, key in contents.experts.items()},
        gmm=gmm,
        covariance=covariance,
        unknown_above=contents.unknown_above,
    )


def save(versions: Versions, state: State) -> Contents:
    """Store the state's objects. No version has them until it is committed."""
    (gmm, covariance), objects = state.known(), versions.objects

    def put(tensors: Mapping[str, Tensor]) -> str:
        return objects.put(to_bytes(tensors))

    return Contents(
        classes=state.model.head.classes,
        blocks=state.model.head.blocks,
        unknown_above=state.unknown_above,
        temperature=state.model.head.temperature,
        backbone=put(state.model.backbone.state_dict()),
        head=put(state.model.head.state_dict()),
        gmm=objects.put(gmm.to_json()),
        covariance=objects.put(covariance.to_json()),
        domains={name: put(_from_best(best)) for name, best in state.domains.items()},
        experts={name: put(_from_expert(expert)) for name, expert in state.experts.items()},
    )


def to_bytes(tensors: Mapping[str, Tensor]) -> bytes:
    copies = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    return safetensors.torch.save(copies)


def _from_best(best: Best) -> dict[str, Tensor]:
    keys = sorted(best)
    labels = [best[key] for key in keys]
    return {"guard": torch.tensor(keys).long(), "best": torch.tensor(labels).long()}


def _to_best(tensors: dict[str, Tensor]) -> Best:
    return dict(zip(tensors["guard"].tolist(), tensors["best"].tolist(), strict=True))


def _from_expert(expert: Expert) -> dict[str, Tensor]:
    return {
        "labels": expert.labels,
        "centres": expert.centres,
        "images": torch.tensor(expert.images),
        **{_VECTOR + name: tensor for name, tensor in expert.task_vector.items()},
    }


def _to_expert(tensors: dict[str, Tensor]) -> Expert:
    vector = {name[len(_VECTOR) :]: tensors[name] for name in tensors if name.startswith(_VECTOR)}
    return Expert(vector, tensors["labels"], tensors["centres"], int(tensors["images"]))
