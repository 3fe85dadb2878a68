"""Which backbone a project has. Needs no torch."""

from edgecdl_runtime.system.records import Record

DEFAULT_BACKBONE = "vit_small_patch14_dinov2.lvd142m"
DEFAULT_IMAGE_SIZE = 224


class Backbone(Record):
    """What a project fixes for good: the architecture and the input that it expects."""

    name: str
    image_size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    width: int
