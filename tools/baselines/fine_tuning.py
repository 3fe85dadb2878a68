"""Fine-tuning, with the default method's loop and augmentation, but no merge and no retraining."""

from dataclasses import replace

from edgecdl.methods.duct_plus import fine_tune
from edgecdl.methods.jobs import LearnJob


def in_sequence(job: LearnJob) -> None:
    fine_tune(replace(job, replay=job.replay[:0], replay_weights=job.replay_weights[:0]))
