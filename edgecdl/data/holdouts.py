"""Hold images out of training: labelled ones for the guard set, and a share of each stream.

Invariants: a guard image was never trained on; neither it, its near-duplicates
nor the rest of its group is trained on afterwards; and a class keeps half its images to train on.
A class that is mostly one scene, such as a sound part before a fixed camera, is the exception: it
gives guard images though their near-duplicates are trained on, or the gate could not protect it.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from edgecdl.config import Memory
from edgecdl.data.arrivals import NO_GROUP
from edgecdl.data.duplicates import ImageSet, Lookalikes
from edgecdl.data.sets import Labelled, rank_within_class

_OF_A_FOUND_GROUP = 6
_TRIES_PER_IMAGE = 5  # candidates tried for each wanted guard image, before a class goes short


@dataclass(frozen=True)
class Split:
    """Masks over a round's images. Some may be in neither part."""

    train: Tensor
    held: Tensor


def split_guard(
    data: Labelled, groups: Tensor, trained: Tensor, held: Tensor, config: Memory, found: Tensor
) -> Split:
    """Choose guard images from `data`, going through it in order.

    `groups` (N,) numbers each image's group, `trained` (N,) marks those that an earlier round
    learnt from, and `held` (C,) counts the guard images that the domain has already. Those whose
    group was `found` (N,), not given, are so alike that only a few of each are worth having.
    """
    counts = data.labels.bincount(minlength=len(held))
    room = (config.guard_per_class - held).clamp(min=0)
    wanted = (config.guard_share * counts).round().long().minimum(room)
    tries = _TRIES_PER_IMAGE * wanted
    guard, out = torch.zeros(2, len(data), dtype=torch.bool)
    lookalikes = Lookalikes(data)
    for index, label in enumerate(data.labels.tolist()):
        if wanted[label] <= 0 or tries[label] <= 0 or out[index] or trained[index]:
            continue
        tries[label] -= 1
        members = groups == groups[index]
        if groups[index] == NO_GROUP:
            members = torch.arange(len(data)) == index
        members &= ~out
        chosen = members.clone()
        labels = data.labels[members]
        chosen[members] = rank_within_class(labels, torch.zeros(len(labels))) < room[labels]
        if found[index]:
            chosen &= chosen.cumsum(0) <= _OF_A_FOUND_GROUP
        is_one_scene = 2 * lookalikes.of(data[index : index + 1]).sum() > counts[label]
        related = members if is_one_scene else members | lookalikes.of(data[chosen])
        lost = data.labels[out | related].bincount(minlength=len(held))
        if trained[related].any() or (2 * lost > counts).any():
            continue
        guard, out = guard | chosen, out | related
        taken = data.labels[chosen].bincount(minlength=len(held))
        wanted, room = wanted - taken, room - taken
    return Split(train=~out, held=guard)


def split_stream(images: ImageSet, groups: Tensor, trained: Tensor, config: Memory) -> Split:
    """Hold back the first of the images that are not `trained` (N,), and their near-duplicates.

    Whole groups come first, since only those can later give guard images. A stream of a few long
    groups, such as one video, gives single images.
    """
    wanted = min(round(config.held_back_share * len(images)), config.held_back_images)
    held = whole_groups(groups, ~trained, wanted)
    free = ~trained & ~held
    held |= free & (free.cumsum(0) <= wanted - held.sum())
    return Split(train=~Lookalikes(images).of(images[held]), held=held)


def whole_groups(groups: Tensor, allowed: Tensor, room: int) -> Tensor:
    """Go through the `allowed` images (N,), taking each with its group while there is `room`."""
    numbers = torch.where(groups == NO_GROUP, -1 - torch.arange(len(groups)), groups)
    _, members, sizes = numbers.unique(return_inverse=True, return_counts=True)
    taken = []
    for group in dict.fromkeys(members[allowed].tolist()):
        if (size := int(sizes[group])) <= room:
            taken.append(group)
            room -= size
    return torch.isin(members, members.new_tensor(taken))
