"""Rearrange a model so that its graph computes the same with less work."""

import copy
from typing import Any

import torch
from timm.layers import GELU, Attention, Mlp
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn


def streamline(model: nn.Module, size: int) -> nn.Module:
    """Return a copy for export. Backbones other than a plain ViT keep their layers."""
    result = copy.deepcopy(model)
    lean: Any = result
    # Broadcasting whole rows is ten times as fast as broadcasting three colours.
    lean.mean, lean.std = (part.expand(3, 1, size).clone() for part in (lean.mean, lean.std))
    backbone = lean.backbone
    # With channels-last strides, the exporter writes pooling as a gather of computed indices.
    backbone.register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous())
    if type(backbone) is VisionTransformer and all(map(_is_plain, backbone.blocks)):
        last = backbone.blocks[-1]
        pooled = backbone.global_pool == "token"
        backbone.blocks = nn.Sequential(
            *(_LeanBlock(block, pooled and block is last) for block in backbone.blocks)
        )
    return result.eval()


def _is_plain(block: Any) -> bool:
    if type(block) is not Block or type(block.attn) is not Attention:
        return False
    parts = block.attn.named_children()
    return {name for name, part in parts if list(part.parameters())} == {"qkv", "proj"}


class _LeanBlock(nn.Module):
    """A ViT block with no slicing. The last computes only the class token, which alone is read."""

    def __init__(self, block: Any, class_token_only: bool) -> None:
        super().__init__()
        self.block = block
        self.class_token_only = class_token_only
        if type(block.mlp) is Mlp and type(block.mlp.act) in (nn.GELU, GELU):
            block.mlp.act = _Gelu()
        scales = (block.attn.scale, 1, 1)
        self.qkv = nn.ModuleList(_third(block.attn.qkv, *pair) for pair in enumerate(scales))

    def forward(self, tokens: Tensor) -> Tensor:
        block = self.block
        normed = asking = block.norm1(tokens)
        if self.class_token_only:
            tokens, asking = tokens[:, :1], normed[:, :1]
        query, key, value = (
            layer(source).unflatten(2, (block.attn.num_heads, -1))
            for layer, source in zip(self.qkv, (asking, normed, normed), strict=True)
        )
        weights = (query.transpose(1, 2) @ key.permute(0, 2, 3, 1)).softmax(-1)
        attended = (weights @ value.transpose(1, 2)).transpose(1, 2).flatten(2)
        tokens = tokens + block.ls1(block.attn.proj(attended))
        return torch.add(tokens, block.ls2(block.mlp(block.norm2(tokens))))


class _Gelu(nn.Module):
    """GELU, in the order of steps that ONNX Runtime recognises and fuses."""

    def forward(self, values: Tensor) -> Tensor:
        return values * ((values / 2**0.5).erf() + 1) * 0.5


def _third(qkv: nn.Linear, index: int, scale: float) -> nn.Linear:
    part = copy.deepcopy(qkv)
    for name, parameter in qkv.named_parameters():
        setattr(part, name, nn.Parameter(scale * parameter.detach().chunk(3)[index]))
    return part
