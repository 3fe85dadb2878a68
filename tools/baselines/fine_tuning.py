"""Fine-tuning, with the default method's own loop and augmentation, but without Duct's merge."""

from dataclasses import replace

from edgecdl.methods.duct_plus import fine_tune
from edgecdl.methods.jobs import LearnJob


def in_sequence(job: LearnJob) -> None:
    with_replay(replace(job, replay=job.replay[:0], trusted=job.trusted[:0]))


def with_replay(job: LearnJob) -> None:
    fine_tune(job, job.config.learn.epochs)
