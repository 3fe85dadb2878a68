"""Other people's methods, written from their papers. Importing this package registers them."""

from edgecdl.methods import ADAPT, LEARN
from edgecdl.methods.duct_plus import fine_tune
from tools.baselines import fine_tuning, ridge, roid, shot, tent

ADAPT.update(
    {"tent": tent.adapt, "shot": shot.adapt, "shot+": shot.adapt_with_replay, "roid": roid.adapt}
)
LEARN.update(ridge=ridge.learn, finetune=fine_tuning.in_sequence, replay=fine_tune)
