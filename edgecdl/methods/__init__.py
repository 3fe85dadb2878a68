"""The methods, by name. Each is a function of tensors and a config that updates the model."""

from collections.abc import Callable

from edgecdl.methods import duct, duct_plus, ldaucid, ldaucid_plus
from edgecdl.methods.jobs import AdaptJob, LearnJob

LEARN: dict[str, Callable[[LearnJob], None]] = {"duct+": duct_plus.learn, "duct": duct.learn}
ADAPT: dict[str, Callable[[AdaptJob], None]] = {
    "ldaucid+": ldaucid_plus.adapt,
    "ldaucid": ldaucid.adapt,
}
TAUGHT = {"duct+", "ldaucid+"}  # those that train on pseudo-labels
