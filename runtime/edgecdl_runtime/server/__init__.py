"""A device over HTTP: an image upload, the Open Inference Protocol, and Prometheus metrics."""

from edgecdl_runtime.server.app import make_app
from edgecdl_runtime.server.listener import listen

__all__ = ["listen", "make_app"]
