"""A frozen model that helps to label images on the host. It is never exported."""

from torch import Tensor
from torch.nn.functional import interpolate

from edgecdl.model.backbone import Weights, enlarge
from edgecdl.model.spec import Backbone
from edgecdl.model.student import Model


class Teacher(Model):
    """The pretrained backbone, which no round has changed, so it shares no round's mistakes.

    It sees small images enlarged: its features are much better near the size it was trained at.
    """

    def __init__(self, backbone: Backbone, pretrained: Weights) -> None:
        super().__init__(backbone, pretrained)
        self._size = enlarge(backbone, self.backbone)

    def embed(self, image: Tensor) -> Tensor:
        planes = interpolate(image.permute(0, 3, 1, 2).float(), self._size, mode="bicubic")
        return super().embed(planes.permute(0, 2, 3, 1))
