"""The rival: what an expert writes with OpenCV and OpenVINO. It imports nothing of edgecdl's.

It shrinks with anti-aliasing, decodes JPEGs at a reduced size, and overlaps inference with
decoding. Each way in is also a whole program, which prints a line for each label:

    python -m tools.speed.expert MODEL files PATH... | video FILE | live URL | serve PORT
"""

import io
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import Full, Queue
from typing import Any

import cv2
import numpy as np
from PIL import Image

sys.modules["openvino_telemetry"] = None  # or importing it reports to Intel
import openvino  # noqa: E402

_REDUCED = {
    8: cv2.IMREAD_REDUCED_COLOR_8,
    4: cv2.IMREAD_REDUCED_COLOR_4,
    2: cv2.IMREAD_REDUCED_COLOR_2,
}


class Expert:
    def __init__(self, model: str | Path, hint: str = "LATENCY") -> None:
        core = openvino.Core()
        graph = core.read_model(model)
        self.size = graph.input().partial_shape[1].get_length()
        graph.reshape([1, self.size, self.size, 3])
        self._model = core.compile_model(graph, "CPU", {"PERFORMANCE_HINT": hint})
        self._request = self._model.create_infer_request()

    def prepare(self, frame: Any) -> Any:
        """Halving is OpenCV's quick case; INTER_AREA alone takes six times as long."""
        while min(frame.shape[:2]) >= 2 * self.size:
            frame = cv2.resize(frame, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
        kind = cv2.INTER_AREA if min(frame.shape[:2]) > self.size else cv2.INTER_LINEAR
        square = cv2.resize(frame, (self.size, self.size), interpolation=kind)
        return cv2.cvtColor(square, cv2.COLOR_BGR2RGB)[None]

    def decode(self, jpeg: bytes) -> Any:
        most = min(Image.open(io.BytesIO(jpeg)).size) // self.size
        flag = next((flag for n, flag in _REDUCED.items() if n <= most), cv2.IMREAD_COLOR)
        return cv2.imdecode(np.frombuffer(jpeg, np.uint8), flag)

    def infer(self, pixels: Any) -> int:
        return int(self._request.infer([pixels], share_inputs=True)[0].argmax())

    def array(self, frame: Any) -> int:
        return self.infer(self.prepare(frame))

    def jpeg(self, data: bytes) -> int:
        return self.array(self.decode(data))

    def regions(self, frame: Any, boxes: Iterable[Sequence[int]]) -> list[int]:
        return [self.array(frame[top:bottom, left:right]) for left, top, right, bottom in boxes]

    def print_all(self, prepared: Iterable[Any]) -> None:
        queue = openvino.AsyncInferQueue(self._model)
        queue.set_callback(lambda request, _: print(request.get_output_tensor(0).data.argmax()))
        for pixels in prepared:
            queue.start_async([pixels])
        queue.wait_all()


def files(model: str, *paths: str) -> None:
    expert = Expert(model, "THROUGHPUT")

    def read(path: Path) -> Any:
        return expert.prepare(expert.decode(path.read_bytes()))

    with ThreadPoolExecutor(cv2.getNumberOfCPUs()) as pool:
        expert.print_all(pool.map(read, map(Path, paths)))


def video(model: str, file: str) -> None:
    expert = Expert(model, "THROUGHPUT")
    expert.print_all(map(expert.prepare, _frames(file)))


def live(model: str, url: str) -> None:
    """A thread keeps decoding, so that frames do not queue up."""
    expert, newest = Expert(model), Queue(1)

    def receive() -> None:
        for frame in _frames(url):
            try:
                newest.put_nowait(frame)
            except Full:
                continue

    threading.Thread(target=receive, daemon=True).start()
    while True:
        print(expert.array(newest.get()), flush=True)


def serve(model: str, port: str) -> None:
    import flask
    import waitress

    expert, app = Expert(model), flask.Flask(__name__)
    app.post("/predict")(lambda: {"label": expert.jpeg(flask.request.get_data())})
    waitress.serve(app, host="127.0.0.1", port=int(port), threads=1)


def _frames(source: str) -> Iterator[Any]:
    capture = cv2.VideoCapture(source)
    while (frame := capture.read()[1]) is not None:
        yield frame


if __name__ == "__main__":
    model_file, way, *arguments = sys.argv[1:]
    {"files": files, "video": video, "live": live, "serve": serve}[way](model_file, *arguments)
