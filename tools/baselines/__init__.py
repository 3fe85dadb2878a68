"""Other people's methods, written from their papers. Importing this package registers them."""

from edgecdl.methods import ADAPT, LEARN
from edgecdl.methods.duct_plus import fine_tune
from tools.baselines import fine_tuning, ridge, roid, shot, tent

ADAPT.update(
    {"tent": tent.adapt, "shot": shot.adapt, "shot+": shot.adapt_with_replay, "roid": roid.adapt}
)
LEARN.update(ridge=ridge.learn, finetune=fine_tuning.in_sequence, replay=fine_tune)

# The gate is part of this project's methods, so no baseline runs behind it. The rates did best on
# a validation split of PACS, as the default method's did.
_RATES = {"tent": 1e-3, "shot": 2e-5, "shot+": 7e-5, "roid": 2e-4}
SETTINGS = {name: ["gate.enabled=false"] for name in ("ridge", "finetune", "replay")} | {
    name: ["gate.enabled=false", f"adapt.rate={rate}"] for name, rate in _RATES.items()
}
