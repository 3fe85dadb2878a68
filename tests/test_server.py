import base64
import http.client
import io
import json
import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.http as triton
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from edgecdl_runtime.errors import BackendError
from edgecdl_runtime.server import make_app
from edgecdl_runtime.server.app import MAX_BODY
from tests.support import frames, run, start

TOKEN = "0123456789abcdef"
INFER = "/v2/models/edgecdl/infer"


@pytest.fixture
def client(device):
    return make_app(device, None).test_client()


def test_a_real_client_and_a_real_server_agree_with_the_library(device, day):
    pixels, files = np.stack(frames(0, 3)), [day / "rows/0.png", day / "checks/0.png"]
    environment = os.environ | {"EDGECDL_TOKEN": TOKEN}
    headers = {"Authorization": f"Bearer {TOKEN}"}
    command = ("device", "serve", "--port", 0, "--state", device.state, "--json")
    with start(*command, env=environment) as process:
        try:
            port = json.loads(process.stdout.readline())["port"]
            client = triton.InferenceServerClient(f"127.0.0.1:{port}")

            def infer(array, kind, binary=True):
                image = triton.InferInput("image", list(array.shape), kind)
                image.set_data_from_numpy(array, binary_data=binary)
                return client.infer("edgecdl", [image], "1", request_id="7", headers={**headers})

            assert (client.is_server_live(), client.is_server_ready()) == (True, True)
            assert client.is_model_ready("edgecdl", headers=headers)
            assert client.get_server_metadata(headers)["name"] == "edgecdl"
            assert client.get_model_metadata("edgecdl", headers=headers)["versions"] == ["1"]
            with pytest.raises(triton.InferenceServerException, match="Bearer"):
                client.get_server_metadata({"Authorization": "Bearer another"})
            expected = [device.classifier.predict(frame) for frame in pixels]
            for result in (infer(pixels, "UINT8"), infer(pixels, "UINT8", binary=False)):
                assert result.get_response()["id"] == "7"
                assert list(result.as_numpy("label")) == [found.label for found in expected]
                np.testing.assert_allclose(result.as_numpy("embedding")[2], expected[2].embedding)
                assert list(result.as_numpy("classes")) == list(expected[0].probabilities)
                assert result.as_numpy("probabilities")[1].max() == pytest.approx(
                    expected[1].confidence
                )
            idle = [socket.create_connection(("127.0.0.1", port)) for _ in range(700)]
            assert triton.InferenceServerClient(f"127.0.0.1:{port}").is_server_live()
            for connection in idle:
                connection.close()
            client = triton.InferenceServerClient(f"127.0.0.1:{port}")
            encoded = np.array([path.read_bytes() for path in files], object)
            assert list(infer(encoded, "BYTES").as_numpy("label")) == ["rows", "checks"]
            connection = http.client.HTTPConnection("127.0.0.1", port)
            connection.request("POST", "/predict", headers={"Content-Length": MAX_BODY + 1})
            assert connection.getresponse().status == 413
        finally:
            process.terminate()
    assert (process.returncode, device.status().frames) == (0, 8)


def test_an_image_may_come_raw_in_a_form_or_as_base64(client, device, day):
    data = (day / "rows/0.png").read_bytes()
    found = device.classifier.predict(data)
    expected = found.as_dict() | {"probabilities": found.probabilities}
    as_curl = "application/x-www-form-urlencoded"
    assert client.post("/predict", data=data, content_type=as_curl).json == expected
    assert client.post("/predict", data={"file": (io.BytesIO(data), "a.png")}).json == expected
    asked = tensor(datatype="BYTES", shape=[1], data=[base64.b64encode(data).decode()])
    (output,) = client.post(INFER, json=asked | {"outputs": [{"name": "label"}]}).json["outputs"]
    assert output["data"] == ["rows"]
    device.flush()
    families = text_string_to_metric_families(client.get("/metrics").text)
    values = {
        (found.name, *found.labels.values()): found.value
        for family in families
        for found in family.samples
    }
    assert values["edgecdl_predictions_total", "rows"] == 3
    assert values[("edgecdl_inference_duration_seconds_count",)] == 3
    assert values[("edgecdl_buffer_samples",)] == 1


def blank(size, kind):
    Image.new("L", size, 99).save(file := io.BytesIO(), kind)
    return file.getvalue()


def test_large_pictures_are_decoded_in_one_thread_and_small_ones_in_any(device, monkeypatch):
    app, real, threads = make_app(device, None), device.predict, []
    monkeypatch.setattr(
        device, "predict", lambda *a, **k: threads.append(threading.get_ident()) or real(*a, **k)
    )

    def post(data):
        return app.test_client().post("/predict?camera=door", data=data).status_code

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(post, [blank((2000, 1500), "PNG")] * 4)) == [200] * 4
    assert (len(set(threads)), post(blank((99, 99), "PNG")), threads[-1]) == (
        1,
        200,
        threading.get_ident(),
    )
    assert (post(blank((70_000, 1), "PNG")), device.status().cameras["door"].frames) == (400, 5)


def test_it_is_not_ready_while_its_backend_keeps_failing(client, device, monkeypatch):
    def fail(_):
        raise BackendError("the GPU is lost")

    def codes():
        posted = [client.post("/predict", data=blank((9, 9), "PNG")).status_code for _ in range(5)]
        paths = ("health/live", "health/ready", "models/edgecdl/ready")
        return [posted[-1], *(client.get(f"/v2/{path}").status_code for path in paths)]

    with monkeypatch.context() as patch:
        patch.setattr(device.classifier.backend, "run", fail)
        assert (codes(), "the GPU is lost" in device.status().problems[0]) == (
            [503, 200, 503, 503],
            True,
        )
    assert codes() == [200] * 4


def tensor(**changes):
    image = {"name": "image", "datatype": "UINT8", "shape": [1, 1, 1, 3], "data": [1, 2, 3]}
    return {"inputs": [image | changes]}


@pytest.mark.parametrize(
    ("path", "options", "status"),
    [
        ("/predict", {"data": b""}, 400),
        ("/predict", {"data": b"/etc/passwd"}, 400),
        ("/predict", {"data": {"file": "text"}, "content_type": "multipart/form-data"}, 400),
        ("/predict", {"data": b"x", "headers": {"Origin": "http://page.test"}}, 403),
        ("/predict", {"data": b"x", "headers": {"Host": "rebound.test"}}, 403),
        ("/v2/models/other/infer", {"json": tensor()}, 404),
        ("/v2/models/edgecdl/versions/9/infer", {"json": tensor()}, 404),
        (INFER, {"data": b"[" * 10**5}, 400),
        (INFER, {"data": b"\xff", "headers": {"Inference-Header-Content-Length": "x"}}, 400),
        (INFER, {"data": b"x", "headers": {"Content-Encoding": "gzip"}}, 415),
        (INFER, {"json": tensor(data=[[1, 2], 3])}, 400),
        (INFER, {"json": {"inputs": []}}, 400),
        (INFER, {"json": tensor() | {"outputs": [{"name": "logits"}]}}, 400),
        (INFER, {"json": tensor(datatype="FP32")}, 400),
        (INFER, {"json": tensor(shape=[1, 3, 1, 1])}, 400),
        (INFER, {"json": tensor(shape=[1, 10**30, 10**30, 3])}, 400),
        (INFER, {"json": tensor(shape=[65, 1, 1, 3], data=[0] * 195)}, 400),
        (INFER, {"json": tensor(data=[1, 2, 256])}, 400),
        (INFER, {"json": tensor(data=[0.1, 0.2, 0.3])}, 400),
        (INFER, {"json": tensor(data=None)}, 400),
        (INFER, {"json": tensor(datatype="BYTES", shape=[1], data=[7])}, 400),
        (INFER, {"json": tensor(datatype="BYTES", shape=[2], data=["AAAA"])}, 400),
    ],
)
def test_a_bad_request_gets_a_4xx_and_its_reason(client, path, options, status):
    response = client.post(path, **options)
    assert (response.status_code, bool(response.json["error"])) == (status, True)


def test_any_address_but_loopback_needs_a_token(device, monkeypatch):
    monkeypatch.delenv("EDGECDL_TOKEN", raising=False)
    monkeypatch.setattr("edgecdl_runtime.server.listener.create_server", None)  # it opens nothing
    for host in ("0.0.0.0", "::", "", "localhost.test"):
        result = run("device", "serve", "--host", host, "--state", device.state)
        assert (result.exit_code, "needs a token" in result.stderr) == (1, True)
