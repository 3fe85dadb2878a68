import torch

from edgecdl.config import Memory
from edgecdl.data.arrivals import NO_GROUP
from edgecdl.data.holdouts import split_guard, split_stream
from edgecdl.data.sets import Images, Labelled
from tests.support import labelled


def split(data, groups=None, trained=None):
    groups = torch.full((len(data),), NO_GROUP) if groups is None else groups
    trained = torch.zeros(len(data), dtype=torch.bool) if trained is None else trained
    found = torch.zeros(len(data), dtype=torch.bool)
    return split_guard(data, groups, trained, torch.zeros(3, dtype=torch.long), Memory(), found)


def test_each_class_gives_its_share():
    data = labelled(0, per_class=40)
    result = split(data)
    assert data.labels[result.held].bincount().tolist() == [6, 6, 6]
    assert torch.equal(result.train, ~result.held)


def test_a_group_is_never_on_both_sides():
    data = labelled(0, per_class=40)
    groups = torch.arange(len(data)) % 30
    result = split(data, groups)
    assert result.held.any()
    assert not set(groups[result.held].tolist()) & set(groups[result.train].tolist())


def test_near_duplicates_of_guard_images_are_not_trained_on():
    data = labelled(0)
    brighter = (data.images.pixels().int() + 3).clamp(max=255).byte()
    result = split(Labelled.join([data, Labelled(Images.of(brighter), data.labels)]))
    originals = torch.arange(len(data)).repeat(2)
    assert result.held.any()
    assert not set(originals[result.held].tolist()) & set(originals[result.train].tolist())


def test_an_image_that_was_trained_on_never_becomes_a_guard_image():
    data = labelled(0, per_class=40)
    trained = torch.arange(len(data)) < 90
    result = split(data, trained=trained)
    assert result.held.any()
    assert not (result.held & trained).any()


def test_a_class_of_two_images_keeps_both_to_train_on():
    assert split(labelled(0, per_class=2)).train.all()


def test_a_stream_holds_back_its_share_and_trains_on_no_near_duplicate_of_it():
    pixels = labelled(0).images.pixels()
    stream = Images.of(torch.cat([pixels, (pixels.int() + 3).clamp(max=255).byte()]))
    trained = torch.arange(120) < 5
    result = split_stream(stream, torch.full((120,), NO_GROUP), trained, Memory())
    assert result.held.nonzero()[:, 0].tolist() == list(range(5, 17))
    assert (~result.train).nonzero()[:, 0].tolist() == [*range(5, 17), *range(65, 77)]


def test_a_stream_holds_back_whole_groups_where_it_can():
    stream, untrained = labelled(0, per_class=40).images, torch.zeros(120, dtype=torch.bool)
    visits = torch.arange(120) % 30
    held = split_stream(stream, visits, untrained, Memory()).held
    assert visits[held].bincount().tolist() == [4, 4, 4]
    one_video = torch.zeros(120, dtype=torch.long)
    assert split_stream(stream, one_video, untrained, Memory()).held.sum() == 12
