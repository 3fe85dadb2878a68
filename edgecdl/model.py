"""The one model that every method updates: a backbone, a unit embedding and a cosine head."""

import hashlib
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, normalize

from edgecdl.backbone import Backbone, Weights

LOGIT_SCALE = 16.0
SHARED_BLOCK = ""  # the rows that belong to no one domain
_ABSENT = -1e4  # the logit of a row that a block lacks; finite in half precision


def cosine_logits(embeddings: Tensor, rows: Tensor) -> Tensor:
    """Return scaled cosines (N, R) of unit embeddings (N, D) with rows (R, D)."""
    return torch.matmul(LOGIT_SCALE * embeddings, normalize(rows, dim=-1).T)


class Head(nn.Module):
    """K named blocks of C cosine rows. A class's logit is that of its best row in any block."""

    present: Tensor  # (K, C): whether a block has a row for a class

    def __init__(self, width: int, classes: Sequence[str] = (), blocks: Sequence[str] = ()) -> None:
        super().__init__()
        self.classes = list(classes)
        self.blocks = list(blocks)
        self.rows = nn.Parameter(torch.zeros(len(blocks), len(classes), width))
        self.register_buffer("present", torch.zeros(len(blocks), len(classes), dtype=torch.bool))

    def forward(self, embeddings: Tensor) -> Tensor:
        logits = cosine_logits(embeddings, self.rows.flatten(0, 1))
        logits = torch.unflatten(logits, 1, self.present.shape)
        return logits.masked_fill(~self.present, _ABSENT).amax(1)

    def rowless(self) -> Tensor:
        """Return which classes (C,) have no row in any block yet, on the CPU."""
        return ~self.present.any(0).cpu()

    def add_classes(self, names: Sequence[str]) -> None:
        """Append the names that are new. Known classes keep their indices."""
        self.classes += [name for name in names if name not in self.classes]
        self._grow()

    def set_rows(self, block: str, labels: Tensor, rows: Tensor) -> None:
        """Give `block`, which may be new, these rows for the classes `labels`."""
        if block not in self.blocks:
            self.blocks.append(block)
            self._grow()
        self.rows.data[self.blocks.index(block), labels] = normalize(rows.detach(), dim=-1)
        self.present[self.blocks.index(block), labels] = True

    def get_rows(self, block: str, labels: Tensor) -> Tensor:
        return normalize(self.rows.detach()[self.blocks.index(block), labels], dim=-1)

    def _grow(self) -> None:
        """Make room for every block and class. Torch 2.9 cannot pad a tensor that is empty."""
        blocks, classes, width = self.rows.shape
        rows = self.rows.new_zeros(len(self.blocks), len(self.classes), width)
        present = self.present.new_zeros(rows.shape[:2])
        rows[:blocks, :classes], present[:blocks, :classes] = self.rows.detach(), self.present
        self.rows, self.present = nn.Parameter(rows), present


class Model(nn.Module):
    """Maps images (N, S, S, 3) with values from 0 to 255 to logits (N, C) and embeddings (N, D).

    It stays in evaluation mode, in training too. So BatchNorm keeps its pretrained statistics,
    which makes a task vector a matter of parameters alone, and one model right for all domains.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, backbone: Backbone, weights: Weights, head: Head | None = None) -> None:
        super().__init__()
        self.spec = backbone
        self.backbone = backbone.build(weights)
        self.head = head or Head(backbone.width)
        for name, values in (("mean", backbone.mean), ("std", backbone.std)):
            self.register_buffer(name, 255 * torch.tensor(values)[:, None, None], persistent=False)
        self.eval()

    @property
    def device(self) -> torch.device:
        return self.mean.device

    def embed(self, image: Tensor) -> Tensor:
        features = self.backbone((image.float().permute(0, 3, 1, 2) - self.mean) / self.std)
        return normalize(features.float(), dim=-1)

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        embedding = self.embed(image)
        return self.head(embedding), embedding

    def digest(self) -> str:
        """Return the model's hash, which changes with any weight."""
        digest = hashlib.sha256()
        for name, tensor in self.state_dict().items():
            digest.update(name.encode() + tensor.cpu().numpy().tobytes())
        return digest.hexdigest()


class Witness(Model):
    """The pretrained backbone, which no round has changed, so it shares no round's mistakes.

    It sees small images enlarged: its features are much better near the size it was trained at.
    """

    def __init__(self, backbone: Backbone, pretrained: Weights) -> None:
        super().__init__(backbone, pretrained)
        self._size = backbone.enlarge(self.backbone)

    def embed(self, image: Tensor) -> Tensor:
        planes = interpolate(image.permute(0, 3, 1, 2).float(), self._size, mode="bicubic")
        return super().embed(planes.permute(0, 2, 3, 1))
