"""The classifier: rows of unit length, compared with an embedding by their cosine."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

LOGIT_SCALE = 16.0
SHARED_BLOCK = ""  # the rows that belong to no one domain
_SPARE_BLOCK = "\tmerged "  # no domain's name has a tab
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
        self.temperature = 1.0  # divides the logits, so that a probability means what it says
        self.rows = nn.Parameter(torch.zeros(len(blocks), len(classes), width))
        self.register_buffer("present", torch.zeros(len(blocks), len(classes), dtype=torch.bool))

    def forward(self, embeddings: Tensor) -> Tensor:
        logits = cosine_logits(embeddings, self.rows.flatten(0, 1))
        logits = torch.unflatten(logits, 1, self.present.shape)
        return logits.masked_fill(~self.present, _ABSENT).amax(1) / self.temperature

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

    def regroup(self, classes: Sequence[str], targets: Sequence[int | None]) -> None:
        """Give each class's rows to its target among the new `classes`, or drop them.

        A class that gets several keeps them all, in further blocks. So it is predicted exactly
        where any of them was.
        """
        rows, present, names = self.rows.detach(), self.present, self.classes
        self.classes = list(classes)
        self.rows, self.present = nn.Parameter(rows[:, :0]), present[:, :0]
        self._grow()
        moves = [(old, new) for old, new in enumerate(targets) if new is not None]
        for old, new in sorted(moves, key=lambda move: names[move[0]] != classes[move[1]]):
            for block in present[:, old].nonzero()[:, 0].tolist():
                free = self._spare_block(new) if self.present[block, new] else block
                self.rows.data[free, new], self.present[free, new] = rows[block, old], True

    def _spare_block(self, label: int) -> int:
        for block, name in enumerate(self.blocks):
            if name.startswith(_SPARE_BLOCK) and not self.present[block, label]:
                return block
        self.blocks.append(f"{_SPARE_BLOCK}{len(self.blocks)}")
        self._grow()
        return len(self.blocks) - 1

    def _grow(self) -> None:
        """Make room for every block and class. Torch 2.9 cannot pad a tensor that is empty."""
        blocks, classes, width = self.rows.shape
        rows = self.rows.new_zeros(len(self.blocks), len(self.classes), width)
        present = self.present.new_zeros(rows.shape[:2])
        rows[:blocks, :classes], present[:blocks, :classes] = self.rows.detach(), self.present
        self.rows, self.present = nn.Parameter(rows), present
