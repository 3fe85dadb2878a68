"""The routes, and who may call them."""

import hmac
import ipaddress
from functools import partial
from importlib.metadata import version
from typing import Any

from flask import Blueprint, Flask, Response, abort, request
from werkzeug.exceptions import HTTPException

from edgecdl_runtime.device import Device
from edgecdl_runtime.errors import EdgecdlError, InputError
from edgecdl_runtime.frames.images import Picture
from edgecdl_runtime.server import protocol
from edgecdl_runtime.server.lanes import Lanes
from edgecdl_runtime.server.metrics import Metrics

MAX_BODY = 64 * 2**20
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
    app.register_blueprint(_inference_routes(device, lanes := Lanes(device, metrics)))

    @app.post("/predict")
    def predict() -> dict[str, Any]:
        found = lanes.predict(_upload(), request.args.get("camera"))
        return found.as_dict() | {"probabilities": found.probabilities}

    @app.get("/metrics")
    def scrape() -> Response:
        return Response(metrics.text(), content_type=metrics.CONTENT_TYPE)

    return app


def _inference_routes(device: Device, lanes: Lanes) -> Blueprint:
    routes = Blueprint("v2", __name__, url_prefix="/v2")

    def running(name: str, number: str | None) -> str:
        current = str(device.classifier.card.version)
        if name != protocol.MODEL or number not in (None, current):
            abort(404, f"the only model is {protocol.MODEL}, version {current}")
        return current

    @routes.get("")
    def server() -> dict[str, Any]:
        """Binary inputs work, but the extension for them would promise binary outputs too."""
        return {"name": "edgecdl", "version": version("edgecdl"), "extensions": []}

    @routes.get("/health/<any(live, ready):kind>")
    def health(kind: str) -> tuple[dict[str, Any], int]:
        return ({kind: True}, 200) if kind == "live" else _readiness(device)

    @routes.get("/models/<name>")
    @routes.get("/models/<name>/versions/<number>")
    def model(name: str, number: str | None = None) -> dict[str, Any]:
        return protocol.metadata(running(name, number), device.classifier)

    @routes.get("/models/<name>/ready")
    @routes.get("/models/<name>/versions/<number>/ready")
    def ready(name: str, number: str | None = None) -> tuple[dict[str, Any], int]:
        running(name, number)
        return _readiness(device, name=name)

    @routes.post("/models/<name>/infer")
    @routes.post("/models/<name>/versions/<number>/infer")
    def infer(name: str, number: str | None = None) -> dict[str, Any]:
        current, length = running(name, number), request.headers.get(protocol.LENGTH_HEADER)
        body = request.get_data()
        size = int(length) if length and length.isdecimal() and len(length) < 12 else len(body)
        asked, pictures = lanes.parse(size, partial(protocol.parse, body, length))
        camera = asked.parameters.camera if asked.parameters else None
        predictions = [lanes.predict(picture, camera) for picture in pictures]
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


def _readiness(device: Device, **more: str) -> tuple[dict[str, Any], int]:
    """The port opens only once the model has passed its probes, but a backend can fail later."""
    is_ready = device.failure() is None
    return {**more, "ready": is_ready}, 200 if is_ready else 503


def _refusal(error: HTTPException) -> tuple[dict[str, Any], int]:
    return {"error": error.description}, error.code or 500
