"""Prometheus metrics. Every label has a bounded set of values."""

import time
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.metrics_core import GaugeMetricFamily, InfoMetricFamily, Metric
from prometheus_client.registry import Collector

from edgecdl_runtime.classifier import Prediction
from edgecdl_runtime.device import Device
from edgecdl_runtime.frames.images import Picture

_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5)


class Metrics(Collector):
    CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

    def __init__(self, device: Device) -> None:
        self._device, self._registry = device, CollectorRegistry()
        registry = self._registry
        self._predictions = Counter(
            "edgecdl_predictions", "Images classified", ["class"], registry=registry
        )
        self._unknown = Counter("edgecdl_unknown", "Images called unknown", registry=registry)
        self._duration = Histogram(
            "edgecdl_inference_duration_seconds",
            "From an image to its label",
            buckets=_BUCKETS,
            registry=registry,
        )
        registry.register(self)

    def predict(self, picture: Picture, camera: str | None) -> Prediction:
        started = time.perf_counter()
        prediction = self._device.predict(picture, camera=camera)
        self._duration.observe(time.perf_counter() - started)
        self._predictions.labels(prediction.label).inc()
        self._unknown.inc(prediction.unknown)
        return prediction

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        """Report the buffer's last commit, so that a scrape writes nothing."""
        status = self._device.status(thorough=False)
        model = {
            "version": str(status.version),
            "release": str(status.release),
            "backend": str(status.backend),
            "precision": self._device.classifier.card.precision,
        }
        yield InfoMetricFamily("edgecdl_model", "The running model", model)
        for name, meaning, value in (
            ("drift_score", "Above 1 is an alarm", status.drift),
            ("buffer_samples", "Samples in the buffer", status.buffer_samples),
            ("buffer_bytes", "Their size", status.buffer_bytes),
            ("waiting_packs", "Packs that await a receipt", status.waiting_packs),
            ("problems", "Those that `edgecdl device status` lists", len(status.problems)),
        ):
            yield GaugeMetricFamily(f"edgecdl_{name}", meaning, value)
        drifts = GaugeMetricFamily("edgecdl_camera_drift_score", "By camera", labels=["camera"])
        for name, camera in status.cameras.items():
            drifts.add_metric([name], camera.drift)
        yield drifts
