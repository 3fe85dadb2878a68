"""The routes, and who may call them."""

import hmac
import ipaddress
from importlib.metadata import version
from typing import Any

from flask import Blueprint, Flask, Response, abort, request
from werkzeug.exceptions import HTTPException

from edgecdl_runtime.classifier import Prediction
from edgecdl_runtime.device import Device
from edgecdl_runtime.errors import EdgecdlError, InputError
from edgecdl_runtime.frames.images import Picture, check_size
from edgecdl_runtime.server import protocol
from edgecdl_runtime.server.metrics import Metrics

MAX_BODY = 64 * 2**20
_MAX_PIXELS = 50_000_000  # or a few small files could fill a device's memory
_HEALTH = ("/v2/health/live", "/v2/health/ready")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def make_app(device: Device, token: str | None) -> Flask:
    metrics, app = Metrics(device), Flask(__name__, static_folder=None)
    app.config["MAX_CONTENT_LENGTH"] = MAX_BODY
    app.before_request(lambda: _admit(token))
    app.register_error_handler(HTTPException, _refusal)
    app.register_error_handler(InputError, lambda error: ({"error": str(error)}, 400))
    app.register_error_handler(EdgecdlError, lambda error: ({"error": str(error)}, 503))
    app.register_blueprint(_inference_routes(device, metrics))

    @app.post("/predict")
    def predict() -> dict[str, Any]:
        return metrics.predict(_checked(_upload())).as_dict()

    @app.get("/metrics")
    def scrape() -> Response:
        return Response(metrics.text(), content_type=metrics.CONTENT_TYPE)

    return app


def _inference_routes(device: Device, metrics: Metrics) -> Blueprint:
    routes = Blueprint("v2", __name__, url_prefix="/v2")

    def running(name: str, number: str | None) -> str:
        current = str(device.classifier.card.version)
        if name != protocol.MODEL or number not in (None, current):
            abort(404, f"the only model is {protocol.MODEL}, version {current}")
        return current

    @routes.get("")
    def server() -> dict[str, Any]:
        extensions = ["binary_tensor_data"]
        return {"name": "edgecdl", "version": version("edgecdl"), "extensions": extensions}

    @routes.get("/health/<any(live, ready):kind>")
    def health(kind: str) -> dict[str, bool]:
        return {kind: True}  # the port opens only once the model has passed its probes

    @routes.get("/models/<name>")
    @routes.get("/models/<name>/versions/<number>")
    def model(name: str, number: str | None = None) -> dict[str, Any]:
        return protocol.metadata(running(name, number), device.classifier)

    @routes.get("/models/<name>/ready")
    @routes.get("/models/<name>/versions/<number>/ready")
    def ready(name: str, number: str | None = None) -> dict[str, Any]:
        running(name, number)
        return {"name": name, "ready": True}

    @routes.post("/models/<name>/infer")
    @routes.post("/models/<name>/versions/<number>/infer")
    def infer(name: str, number: str | None = None) -> dict[str, Any]:
        current, length = running(name, number), request.headers.get(protocol.LENGTH_HEADER)
        asked, pictures = protocol.parse(request.get_data(), length)
        predictions: list[Prediction] = list(map(metrics.predict, map(_checked, pictures)))
        return protocol.answer(asked, current, predictions)

    return routes


def _admit(token: str | None) -> None:
    """With no token, keep web pages out: a browser on this machine could fill the buffer."""
    if request.headers.get("Content-Encoding", "identity") != "identity":
        abort(415, "send the request uncompressed")
    if token is None:
        host = request.host.rsplit(":", 1)[0] if request.host[-1:] != "]" else request.host
        if "Origin" in request.headers or not is_loopback(host):
            abort(
                403, "a web page, or a name other than localhost, needs the server to have a token"
            )
    elif request.path not in _HEALTH:
        given = request.headers.get("Authorization", "")
        if not hmac.compare_digest(given.encode(), f"Bearer {token}".encode()):
            abort(401, "send the header `Authorization: Bearer TOKEN`")


def _upload() -> Picture:
    if request.mimetype != "multipart/form-data":
        return request.get_data()
    files = [file for _, file in request.files.items(multi=True)]
    if len(files) != 1:
        abort(400, f"the form has {len(files)} files; send one image")
    return bytes(files[0].read())


def _checked(picture: Picture) -> Picture:
    if isinstance(picture, bytes):
        check_size(picture, _MAX_PIXELS)
    return picture


def _refusal(error: HTTPException) -> tuple[dict[str, Any], int]:
    return {"error": error.description}, error.code or 500
