"""The few calls of NVIDIA's driver that running an engine needs.

The driver's interface is the same for every CUDA version, so no CUDA runtime has to be installed,
found, or matched to TensorRT's.
"""

import ctypes
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from ctypes import byref, c_size_t, c_ulonglong, c_void_p
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from edgecdl_runtime.errors import BackendError

_MAPPED = 2  # CU_MEMHOSTALLOC_DEVICEMAP
_NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING
_THIS_THREAD = 1  # CU_STREAM_CAPTURE_MODE_THREAD_LOCAL


@cache
def _driver() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise BackendError("there is no NVIDIA driver") from None


def _call(function: str, *arguments: object) -> None:
    if status := getattr(_driver(), function)(*arguments):
        text = ctypes.c_char_p()
        _driver().cuGetErrorString(status, byref(text))
        raise BackendError(f"CUDA error {status} in {function}: {(text.value or b'').decode()}")


def _new(function: str, *arguments: object) -> c_void_p:
    """Call a function that returns a handle in its first argument."""
    _call(function, byref(handle := c_void_p()), *arguments)
    return handle


def has_driver() -> bool:
    with suppress(BackendError):
        return bool(_driver())
    return False


def describe_gpu() -> str:
    name, version = ctypes.create_string_buffer(256), ctypes.c_int()
    _call("cuInit", 0)
    _call("cuDeviceGetName", name, len(name), 0)
    _call("cuDriverGetVersion", byref(version))
    return f"{name.value.decode()}, CUDA {version.value}"


@contextmanager
def on_gpu() -> Iterator[None]:
    """Make the context that TensorRT uses current in this thread, and then restore the caller's."""
    _call("cuCtxPushCurrent_v2", _primary_context())
    try:
        yield
    finally:
        _driver().cuCtxPopCurrent_v2(byref(c_void_p()))


@cache
def _primary_context() -> c_void_p:
    _call("cuInit", 0)
    return _new("cuDevicePrimaryCtxRetain", 0)


class Stream:
    """A queue of work, with its memory and at most one CUDA graph. Use it within `on_gpu`."""

    def __init__(self) -> None:
        self._owned, self._graph = ExitStack(), ExitStack()
        weakref.finalize(self, _release, self._graph, self._owned)
        self.handle = _new("cuStreamCreate", _NON_BLOCKING)
        self._owned.callback(_call, "cuStreamDestroy_v2", self.handle)

    def share(self, shape: Sequence[int], dtype: DTypeLike) -> tuple[NDArray[Any], int]:
        """Return a pinned array that the GPU reads and writes in place, and its address there."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        host = _new("cuMemHostAlloc", c_size_t(size), _MAPPED)
        self._owned.callback(_call, "cuMemFreeHost", host)
        memory = ctypes.cast(host, ctypes.POINTER(ctypes.c_uint8))
        array = np.ctypeslib.as_array(memory, (size,)).view(dtype).reshape(shape)
        return array, _new("cuMemHostGetDevicePointer_v2", host, 0).value or 0

    def record(self, enqueue: Callable[[], None]) -> Callable[[], None]:
        """Return a function that enqueues the same work in one launch. It outdates the last."""
        self._graph.close()
        _call("cuStreamBeginCapture_v2", self.handle, _THIS_THREAD)
        try:
            enqueue()
        finally:
            _call("cuStreamEndCapture", self.handle, byref(graph := c_void_p()))
            self._graph.callback(_call, "cuGraphDestroy", graph)
        executable = _new("cuGraphInstantiateWithFlags", graph, c_ulonglong(0))
        self._graph.callback(_call, "cuGraphExecDestroy", executable)
        return lambda: _call("cuGraphLaunch", executable, self.handle)

    def wait(self) -> None:
        _call("cuStreamSynchronize", self.handle)


def _release(*stacks: ExitStack) -> None:
    with suppress(BackendError), on_gpu():  # after a fault of the GPU, every call fails
        for stack in stacks:
            stack.close()
