"""SigLIP's text tower, which puts class names in the same space as the teacher's images."""

import re
from collections.abc import Sequence
from pathlib import Path

import torch
from tokenizers import Tokenizer
from torch import Tensor, nn
from torch.nn.functional import linear, normalize

from edgecdl.model.backbone import Weights
from edgecdl_runtime.errors import InputError, first_line

NAME_SCALE = 117.0  # SigLIP's own, from cosines to logits
_PROMPTS = ("{}", "a photo of a {}")
_TOKENS, _END = 64, 1  # its input's length, and the token that ends and pads it
_IN_TORCH = {  # OpenCLIP's names for the layers, and torch's
    "transformer.resblocks": "layers",
    ".attn.": ".self_attn.",
    "ln_1": "norm1",
    "ln_2": "norm2",
    "mlp.c_fc": "linear1",
    "mlp.c_proj": "linear2",
    "ln_final": "norm",
}


class NameEncoder:
    def __init__(self, weights: Weights, tokenizer: Path) -> None:
        try:
            self._tokenizer = Tokenizer.from_file(str(tokenizer))
        except Exception as error:  # noqa: BLE001 - it raises no narrower kind
            raise InputError(f"{tokenizer} cannot be read ({first_line(error)})") from None
        self._tokenizer.enable_truncation(_TOKENS)
        self._tokenizer.enable_padding(length=_TOKENS, pad_id=_END)
        self._weights = weights
        with torch.device("meta"):
            layer = nn.TransformerEncoderLayer(768, 12, 3072, 0, "gelu", 1e-6, True, True)
            self._tower = nn.TransformerEncoder(layer, 12, nn.LayerNorm(768, 1e-6), False).eval()
        renamed = {_torch_name(key): tensor for key, tensor in weights.items()}
        own = {key: renamed[key].float() for key in self._tower.state_dict()}
        self._tower.load_state_dict(own, assign=True)

    @torch.no_grad()
    def __call__(self, names: Sequence[str]) -> Tensor:
        """Return unit embeddings (C, D). SigLIP learnt from lower case with no punctuation."""
        words = [" ".join(re.findall(r"[^\W_]+", name.lower())) for name in names]
        return torch.stack([normalize(self._embed(word).sum(0), dim=0) for word in words])

    def _embed(self, word: str) -> Tensor:
        ids = [self._tokenizer.encode(prompt.format(word)).ids for prompt in _PROMPTS]
        weights = self._weights
        tokens = weights["token_embedding.weight"][torch.tensor(ids)]
        last = self._tower((tokens + weights["positional_embedding"]).float())[:, -1]
        projection = (weights[f"text_projection.{part}"].float() for part in ("weight", "bias"))
        return normalize(linear(last, *projection))


def _torch_name(key: str) -> str:
    for old, new in _IN_TORCH.items():
        key = key.replace(old, new)
    return key
