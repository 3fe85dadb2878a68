"""Consult the teacher about a domain's images. The library keeps each embedding."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate
from tqdm import tqdm

from edgecdl.config import NO_TEACHER, Config
from edgecdl.data.pictures import fingerprint
from edgecdl.data.sets import Images
from edgecdl.methods.opinions import Knowledge
from edgecdl.methods.pseudo_labels import UNANSWERED, PseudoLabels, Stream, pseudo_labels
from edgecdl.model.inference import autocast, embed_all, finite, is_mixed, logits_from
from edgecdl.model.student import Model
from edgecdl.model.teacher import Teacher
from edgecdl.rounds.sets import Sets
from edgecdl_runtime.frames.images import prepare

_log = logging.getLogger(__name__)
_BATCH = 16
_MOST_ANSWERS = 1024  # the newest of a domain
_PATTERNS = list(product((2, 4, 8, 16, 40, 160), (1, 3), ("nearest", "bicubic")))


@dataclass(frozen=True)
class Teaching:
    teacher: Teacher
    sets: Sets
    config: Config

    def label(
        self, model: Model, domain: str, images: Images, embeddings: Tensor, weights: Tensor
    ) -> PseudoLabels:
        """Label `images`, with the help of the answers that people have given for `domain`."""
        stream = self.stream(model, domain, images, embeddings, weights)
        whole = pseudo_labels(stream, self.knowledge(domain), self.config.ldaucid_plus)
        guessed = whole[: len(images)]
        known = self.sets.labelled(self.sets.items(images[self.sets.by_person(images)]))
        own = images.among(known.images)  # a person's label stands, whenever it was given
        guessed.labels[own], guessed.confidence[own], guessed.foreign[own] = known.labels, 1, False
        return guessed

    def stream(
        self, model: Model, domain: str, images: Images, embeddings: Tensor, weights: Tensor
    ) -> Stream:
        """Return how both models see `images`, and after those the domain's other answers."""
        answers = self.sets.answers(domain)[-_MOST_ANSWERS:]
        others = answers.images[~answers.images.among(images)]
        every = Images.join([images, others])
        given = dict(zip(answers.images.keys.tolist(), answers.labels.tolist(), strict=True))
        by_student = torch.cat([embeddings, embed_all(model, others).cpu()])
        return Stream(
            logits=logits_from(model, by_student),
            by_student=by_student,
            by_teacher=self.embed(every),
            answers=torch.tensor([given.get(key, UNANSWERED) for key in every.keys.tolist()]),
            weights=torch.cat([weights, torch.ones(len(others))]),
        )

    def knowledge(self, domain: str) -> Knowledge:
        examples = self.sets.examples(domain, self.config.teacher.examples)
        if not len(examples):
            _log.warning("the library keeps no labelled image, so the teacher has no examples")
        noise = self._noise() if self.config.gate.enabled else None  # or no image is set aside
        votes = self.teacher.name != NO_TEACHER
        return Knowledge(self.embed(examples.images), examples.labels, self._names(), noise, votes)

    def embed(self, images: Images) -> Tensor:
        """The teacher sees the library's own file, which may be larger than the student's input."""
        keys, pictures = images.keys.tolist(), self.sets.pictures

        def pixels(row: int) -> Tensor:
            return torch.tensor(prepare(pictures.file(keys[row]), self.teacher.size))

        return self._cached(keys, lambda rows: self._see(list(map(pixels, rows))))

    def _names(self) -> Tensor | None:
        names, read = self.sets.head.classes, self.teacher.read_names
        if read is None:
            return None
        keys = [_key_of(f"name {name}") for name in names]
        return self._cached(keys, lambda rows: read([names[row] for row in rows]))

    def _noise(self) -> Tensor:
        """Embed random patterns, from coarse to fine, grey and coloured, blocky and smooth."""

        def pixels(row: int) -> Tensor:
            (cells, channels, mode), seeded = _PATTERNS[row], torch.Generator().manual_seed(row)
            drawn = torch.rand(1, channels, cells, cells, generator=seeded)
            planes = interpolate(drawn, self.teacher.size, mode=mode)[0].clamp(0, 1)
            return 255 * planes.expand(3, -1, -1).permute(1, 2, 0)

        keys = [_key_of(f"pattern {pattern}") for pattern in _PATTERNS]
        return self._cached(keys, lambda rows: self._see(list(map(pixels, rows))))

    @torch.no_grad()
    def _see(self, pictures: list[Tensor]) -> Tensor:
        device = self.teacher.device
        with autocast(device, is_mixed(device, self.config.training)):
            return finite(self.teacher.embed(torch.stack(pictures).to(device))).cpu()

    def _cached(self, keys: Sequence[int], compute: Callable[[list[int]], Tensor]) -> Tensor:
        """Return embeddings in half precision's steps, so that kept ones equal fresh ones."""
        pictures, identity = self.sets.pictures, self.teacher.identity
        found = pictures.embeddings(keys, identity)
        missing = [row for row, key in enumerate(keys) if key not in found]
        starts = range(0, len(missing), _BATCH)
        for start in tqdm(starts, "teacher", unit="batch", leave=False, disable=None):
            rows = missing[start : start + _BATCH]
            for row, embedding in zip(rows, compute(rows).numpy(), strict=True):
                found[keys[row]] = embedding.astype("<f2").tobytes()
                pictures.new_embeddings[keys[row]] = identity, found[keys[row]]
        joined = np.frombuffer(b"".join(map(found.__getitem__, keys)), "<f2")
        return torch.from_numpy(joined.astype(np.float32)).view(-1, self.teacher.spec.width)


def _key_of(description: str) -> int:
    """What is no image of the library has a negative key."""
    return -1 - fingerprint(description.encode())
