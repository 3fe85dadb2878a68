"""The methods, by name. Each is a function of tensors and a config that updates the model."""

from collections.abc import Callable

from edgecdl.data.sets import Images
from edgecdl.methods import duct, duct_plus, ldaucid, ldaucid_plus
from edgecdl.methods.jobs import AdaptJob, LearnJob

LEARN: dict[str, Callable[[LearnJob], None]] = {"duct+": duct_plus.learn, "duct": duct.learn}
# One that trains on only some of the images returns those.
ADAPT: dict[str, Callable[[AdaptJob], Images | None]] = {
    "ldaucid+": ldaucid_plus.adapt,
    "ldaucid": ldaucid.adapt,
}
