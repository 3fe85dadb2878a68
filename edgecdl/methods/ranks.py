"""Run a method on all the processes that torchrun started, or on this one alone.

Rank 0 reads, decides and writes. The others only wait for its jobs, so they need none of its
files. All draw the same batches; each augments and embeds its share, and the features are
gathered. So every loss, the sliced Wasserstein term too, is that of the whole batch, and DDP
averages its gradient.
"""

import io
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from edgecdl.methods.jobs import Job
from edgecdl_runtime.errors import EdgecdlError, InputError

_PATIENCE = timedelta(days=1)  # while rank 0 decodes, gates or exports
_UNFINISHED: list[object] = []  # the method that the other ranks are still in


@contextmanager
def joined(device: str | None) -> Iterator[bool]:
    """Yield whether this process is to run the command. The others have served it by then."""
    if device not in (None, "cpu", "cuda"):
        raise InputError("under torchrun each rank takes its own GPU; use --device cuda, or cpu")
    backend = "gloo"
    if device != "cpu" and torch.cuda.is_available():
        if int(os.environ["LOCAL_WORLD_SIZE"]) > torch.cuda.device_count():
            raise InputError("each rank needs a GPU of its own; lower torchrun's --nproc-per-node")
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        backend = "cpu:gloo,cuda:nccl"
    _connect(backend)
    if distributed.get_rank() == 0:
        try:
            yield True
        finally:
            if not _UNFINISHED:  # or the others are in a collective, and torchrun must end them
                _broadcast(None)
    else:
        while (task := _broadcast(None)) is not None:
            with suppress(EdgecdlError):  # rank 0 meets the same, and reports it
                _run_seeded(*task)
        yield False
    distributed.destroy_process_group()


def run(method: Callable[[Job], None], job: Job, seed: int) -> None:
    if _size() == 1:
        _run_seeded(method, job, seed)
        return
    _UNFINISHED.append(method)
    _broadcast((method, job, seed))
    try:
        _run_seeded(method, job, seed)
    except EdgecdlError:  # these follow from gathered values, so every rank has met the same
        _UNFINISHED.pop()
        raise
    _UNFINISHED.pop()


def share(count: int, device: torch.device | None = None) -> Tensor:
    """Return this rank's indices among `count` items. The last ranks repeat some, to fill up."""
    each = -(-count // _size())
    rank = distributed.get_rank() if _size() > 1 else 0
    return (rank * each + torch.arange(each, device=device)) % max(count, 1)


def own(rows: Tensor) -> Tensor:
    """Return this rank's `share` of the rows."""
    return rows if _size() == 1 else rows[share(len(rows), rows.device)]


def gather(part: Tensor, count: int) -> Tensor:
    """Join every rank's results for its `share` of `count` items."""
    if _size() == 1 or not count:
        return part
    parts = [torch.empty_like(part) for _ in range(_size())]
    distributed.all_gather(parts, part.detach().contiguous())
    # Only its own part carries a gradient, enlarged because DDP takes the mean over the ranks.
    parts[distributed.get_rank()] = part.detach() + _size() * (part - part.detach())
    return torch.cat(parts)[:count]


def averaging(
    loss_at: Callable[[int], Tensor], parameters: Sequence[nn.Parameter]
) -> Callable[[int], Tensor]:
    """Return `loss_at`, with the gradients of `parameters` averaged over the ranks."""
    if _size() == 1:
        return loss_at
    return DistributedDataParallel(_Loss(loss_at, parameters), find_unused_parameters=True)


class _Loss(nn.Module):
    def __init__(
        self, loss_at: Callable[[int], Tensor], parameters: Sequence[nn.Parameter]
    ) -> None:
        super().__init__()
        self.loss_at, self.trained = loss_at, nn.ParameterList(parameters)

    def forward(self, step: int) -> Tensor:
        return self.loss_at(step)


def _connect(backend: str) -> None:
    """Torch 2.9's Gloo reports on stdout, which is for results alone."""
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        distributed.init_process_group(backend, timeout=_PATIENCE)
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)


def _size() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


def _broadcast(task: object) -> Any:
    """Send rank 0's task to the others, with what lies on its GPU moved to their own."""
    file = io.BytesIO()
    torch.save(task, file)
    sent = [file.getvalue()]
    distributed.broadcast_object_list(sent, 0, device=torch.device("cpu"))
    if distributed.get_rank() == 0:
        return task

    def place(storage: Any, location: str) -> Any:
        return storage if location == "cpu" else storage.cuda()

    return torch.load(io.BytesIO(sent[0]), place, weights_only=False)  # as collectives do


def _run_seeded(method: Callable[[Job], None], job: Job, seed: int) -> None:
    """Seed the generators that a method uses; the caller's are put back."""
    device = job.model.device
    gpus = [device.index] if device.type == "cuda" else []
    with torch.random.fork_rng(devices=gpus):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            torch.cuda.default_generators[gpu].manual_seed(seed)
        method(job)
