"""Run an engine with TensorRT 10 or 11."""

import threading
from collections import deque
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from edgecdl_runtime.backends.choice import in_batches
from edgecdl_runtime.backends.cuda import Stream, describe_gpu, on_gpu
from edgecdl_runtime.backends.engines import MAX_BATCH
from edgecdl_runtime.errors import BackendError, first_line
from edgecdl_runtime.frames.images import Pixels
from edgecdl_runtime.statistics.gmm import Floats

_JETPACK_RELEASE = Path("/etc/nv_tegra_release")
_TENSORS = {"image": np.uint8, "logits": np.float32, "embedding": np.float32}
_ERRORS: deque[str] = deque(maxlen=20)  # TensorRT logs why a call fails, and returns nothing

_T = TypeVar("_T")


def describe_machine() -> str:
    """Return all that ties an engine to this machine: GPU, driver, TensorRT and JetPack."""
    jetpack = _JETPACK_RELEASE.read_text() if _JETPACK_RELEASE.exists() else ""
    return f"{describe_gpu()}, TensorRT {_tensorrt().__version__} {jetpack}".strip()


def _tensorrt() -> Any:
    try:
        import tensorrt
    except ImportError as error:
        remedy = (
            "make the venv with --system-site-packages"
            if _JETPACK_RELEASE.exists()
            else "install the `tensorrt` extra"
        )
        raise BackendError(f"TensorRT cannot be imported ({first_line(error)}); {remedy}") from None
    return tensorrt


@cache
def _logger() -> Any:
    """TensorRT keeps the first logger that it is given, for the whole process."""
    base = _tensorrt().ILogger

    class Logger(base):  # type: ignore[misc, valid-type]
        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(base.ERROR):
                _ERRORS.append(" ".join(message.split()))

    return Logger()


def _checked(failure: str, call: Callable[..., _T], *arguments: object) -> _T:
    _ERRORS.clear()
    if not (result := call(*arguments)):
        raise BackendError(f"TensorRT {failure} ({[*_ERRORS, 'it logged no cause'][0]})")
    return result


class TensorRT:
    """Single images in a row are replayed as a CUDA graph, which saves most launches."""

    name = "tensorrt"

    def __init__(self, engine: bytes) -> None:
        self._lock = threading.Lock()  # there is one context, with one set of arrays
        self._count = 0  # of the last batch
        self._replay: Callable[[], None] | None = None
        with on_gpu():
            self._runtime = _tensorrt().Runtime(_logger())
            self._engine = _checked(
                "cannot load the engine", self._runtime.deserialize_cuda_engine, engine
            )
            self._context = _checked(
                "cannot start the engine", self._engine.create_execution_context
            )
            self._stream = Stream()
            self._images, self._logits, self._embeddings = map(self._share, _TENSORS)
        self._enqueue = partial(
            _checked, "failed", self._context.execute_async_v3, self._stream.handle.value
        )

    def run(self, images: Pixels) -> tuple[Floats, Floats]:
        if images.shape[1:] != self._images.shape[1:]:
            raise BackendError("the engine is another model's, with another image size")
        return in_batches(self._run_batch, images, MAX_BATCH)

    def _share(self, name: str) -> Any:
        if name not in map(self._engine.get_tensor_name, range(self._engine.num_io_tensors)):
            raise BackendError(f"the engine has no `{name}`; make one with `edgecdl export`")
        _, *shape = self._engine.get_tensor_shape(name)
        array, address = self._stream.share([MAX_BATCH, *shape], _TENSORS[name])
        _checked("cannot start the engine", self._context.set_tensor_address, name, address)
        return array

    def _run_batch(self, images: Pixels) -> tuple[Floats, Floats]:
        count = len(images)
        with self._lock, on_gpu():
            self._images[:count] = images
            if count != self._count:  # a graph holds one shape, whose first run cannot be recorded
                self._count, self._replay = 0, None
                _checked("failed", self._context.set_input_shape, "image", images.shape)
            elif count == 1 and not self._replay:
                self._replay = self._recorded()
            (self._replay or self._enqueue)()
            self._stream.wait()
            self._count = count
            return self._logits[:count].copy(), self._embeddings[:count].copy()

    def _recorded(self) -> Callable[[], None]:
        try:
            return self._stream.record(self._enqueue)
        except BackendError:  # some layers wait for the GPU, which a graph cannot do
            return self._enqueue
