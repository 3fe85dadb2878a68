"""A ridge-regression head on the frozen backbone.

Its closed form needs only sums over the images seen, so learning domains in sequence gives the
same head as learning them together. The benchmark therefore pools them.
"""

import torch
from torch.nn.functional import one_hot

from edgecdl.methods.jobs import LearnJob
from edgecdl.model.head import SHARED_BLOCK
from edgecdl.model.inference import embed_all

_PENALTIES = (0.01, 0.1, 1.0, 10.0)


def learn(job: LearnJob) -> None:
    """Fit the rows, with the penalty that has the least leave-one-out error."""
    embeddings = embed_all(job.model, job.data.images).double()
    classes = len(job.model.head.classes)
    targets = one_hot(job.data.labels, classes).to(embeddings) - 1 / classes
    gram = embeddings.T @ embeddings
    fits = []
    for penalty in _PENALTIES:
        solver = torch.linalg.solve(gram + penalty * torch.eye(len(gram)).to(gram), embeddings.T)
        rows, leverage = solver @ targets, (embeddings * solver.T).sum(1, keepdim=True)
        fits.append((float(((embeddings @ rows - targets) / (1 - leverage)).square().sum()), rows))
    _, rows = min(fits, key=lambda fit: fit[0])
    job.model.head.set_rows(SHARED_BLOCK, torch.arange(classes), rows.T.float())
