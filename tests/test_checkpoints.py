"""One backbone, saved in every way that people save it, must load the same."""

import argparse
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch

from edgecdl.model.backbone import fetch
from edgecdl_runtime.errors import InputError


def weights_of(name, seed=0, **options):
    torch.manual_seed(seed)
    return timm.create_model(name, **{"num_classes": 3} | options).state_dict()


def prefixed(prefix, weights):
    return {prefix + key: tensor for key, tensor in weights.items()}


def assert_loads(path, saved, name, expected, size=32, **options):
    torch.save(saved, path, **options)
    _, found = fetch(name, size, path)
    assert len(found) > 10
    assert all(torch.equal(tensor, expected[key]) for key, tensor in found.items())


BESIDE = {"epoch": 3, "best": np.float64(0.9), "args": argparse.Namespace(data=Path("data"))}
OTHER = weights_of("test_resnet", seed=1)
WRAPPED = {
    "plain": lambda own: own,
    "tutorial": lambda own: {"model_state_dict": own, "optimizer": {0: torch.ones(2)}, **BESIDE},
    "ddp, compiled": lambda own: prefixed("module._orig_mod.", own),
    "lightning": lambda own: {"state_dict": prefixed("model.", own) | {"loss.w": torch.ones(3)}},
    "own head": lambda own: prefixed("net.", own) | {"head.0.weight": torch.ones(3, 9)},
    "a deeper head": lambda own: {k.replace("fc.", "fc.1."): v for k, v in own.items()},
    "moving average": lambda own: {"state_dict": OTHER, "state_dict_ema": own},
    "mask token": lambda own: own | {"mask_token": torch.ones(1, 9)},
}


@pytest.mark.parametrize("way", WRAPPED)
def test_the_backbone_is_found_under_any_key_or_prefix(tmp_path, way):
    own = weights_of("test_resnet")
    assert_loads(tmp_path / "last.ckpt", WRAPPED[way](own), "test_resnet", own)


def test_a_file_from_before_torch_1_6_loads(tmp_path):
    own, old = weights_of("test_resnet"), {"_use_new_zipfile_serialization": False}
    saved = {"model": own, "args": argparse.Namespace(epochs=3)}
    assert_loads(tmp_path / "old.pth", saved, "test_resnet", own, **old)


@pytest.mark.parametrize("name", ["levit_128s", "efficientvit_m0"])
def test_a_head_may_have_its_own_batch_norm(tmp_path, name):
    assert_loads(tmp_path / "w.pth", own := weights_of(name), name, own, size=224)


@pytest.mark.parametrize(("depth", "key"), [(7, "blocks.6"), (5, "blocks.5")])
def test_a_deeper_or_a_shallower_network_does_not_fit(tmp_path, depth, key):
    torch.save(prefixed("model.", weights_of("test_vit", depth=depth)), tmp_path / "w.pth")
    with pytest.raises(InputError, match=f"does not fit test_vit.*such as {key}"):
        fetch("test_vit", 32, tmp_path / "w.pth")


def test_no_code_in_a_checkpoint_runs(tmp_path):
    class Call:
        def __reduce__(self):
            return shutil.copy, (__file__, str(tmp_path / "made"))

    own = weights_of("test_resnet")
    assert_loads(tmp_path / "w.pth", {"model": own, "hook": Call()}, "test_resnet", own)
    assert not (tmp_path / "made").exists()
