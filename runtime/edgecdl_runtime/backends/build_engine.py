"""The subprocess that turns `model.onnx` into `model.engine`, in its working folder."""

import sys
from contextlib import suppress
from pathlib import Path

from polygraphy.backend import trt
from polygraphy.mod.trt_importer import lazy_import_trt


def build(size: int, max_batch: int, workspace_bytes: int) -> None:
    """The network is strongly typed: precision comes from the graph, as TensorRT 11 requires."""
    one = (1, size, size, 3)
    config = trt.CreateConfig(
        profiles=[trt.Profile().add("image", min=one, opt=one, max=(max_batch, *one[1:]))],
        memory_pool_limits={lazy_import_trt().MemoryPoolType.WORKSPACE: workspace_bytes},
        load_timing_cache="timing",
        tf32=True,  # TensorRT's own default, which Polygraphy turns off
    )
    network = trt.network_from_onnx_path("model.onnx", strongly_typed=True)
    engine = trt.engine_bytes_from_network(network, config, save_timing_cache="timing")
    Path("model.engine").write_bytes(engine)


if __name__ == "__main__":
    with suppress(OSError):  # if memory runs out, let the kernel take this process first
        Path("/proc/self/oom_score_adj").write_text("1000")
    build(*map(int, sys.argv[1:]))
