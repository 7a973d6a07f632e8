"""Binary tensors, against tritonclient's own encoder and decoder."""

import json

import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import np_to_triton_dtype

from sagetext.proxy.messages import Reply
from sagetext.proxy.tensors import HEADER
from tests.server.calls import client

ARRAYS = {
    "text": np.array([["é🦙".encode(), b""], [b"\0\r\n", b"x" * 200]], object),
    "flags": np.array([True, False]),
    "ids": np.array([-(2**63), 50256], np.int64),
    "bytes": np.array([0x80, 0xFF], np.uint8),
    "halves": np.array([0.1, -3], np.float16),
    "floats": np.array([[0.1], [1e30]], np.float32),
}


@pytest.fixture
def infer_url(scripted_url, scripted_container):
    """Its model gives back its inputs."""
    scripted_container.answer = lambda request: Reply.of_json(
        {"model_name": "m", "outputs": json.loads(request.body)["inputs"]}
    )
    return f"{scripted_url}/v2/models/m/infer"


def infer(url, outputs=None):
    inputs = [
        triton.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype))
        for name, array in ARRAYS.items()
    ]
    for tensor in inputs:
        tensor.set_data_from_numpy(ARRAYS[tensor.name()], binary_data=tensor.name() != "flags")
    body, length = triton.InferenceServerClient.generate_request_body(inputs, outputs)
    reply = client.post(url, content=body, headers={HEADER: str(length)}).raise_for_status()
    length = int(reply.headers[HEADER])
    return triton.InferenceServerClient.parse_response_body(reply.content, header_length=length)


def test_every_datatype_survives_both_ways_and_sagemaker_sees_only_json(
    infer_url, scripted_container
):
    result = infer(infer_url)
    for name, array in ARRAYS.items():
        np.testing.assert_array_equal(result.as_numpy(name), array, strict=True)
    (request,) = scripted_container.requests
    assert b"binary" not in request.body
    assert HEADER not in request.headers


def test_each_output_comes_in_the_form_that_was_asked(infer_url):
    asked = [triton.InferRequestedOutput("ids"), triton.InferRequestedOutput("bytes", False)]
    result = infer(infer_url, asked)
    assert result.get_output("ids")["parameters"] == {"binary_data_size": 16}
    assert result.get_output("bytes")["data"] == [0x80, 0xFF]


def test_bytes_that_do_not_match_their_description_are_refused(infer_url, scripted_container):
    for datatype, size, data, length, words in [
        ("BYTES", 5, b"\1\0\0\0a", "nine", "Inference-Header-Content-Length"),
        ("BYTES", 5, b"\1\0\0\0a", "9999", "Inference-Header-Content-Length"),
        ("BYTES", 6, b"\1\0\0\0a", None, "does not fit"),
        ("BYTES", 5, b"\1\0\0\0abc", None, "2 bytes of the body belong to no input"),
        ("BYTES", 5, b"\xff\xff\xff\xffa", None, "not BYTES elements"),
        ("BYTES", 5, b"\1\0\0\0\xff", None, "not UTF-8"),
        ("INT32", 3, b"abc", None, "not INT32 elements"),
        ("BF16", 2, b"ab", None, "cannot be sent"),
    ]:
        tensor = {"name": "x", "datatype": datatype, "parameters": {"binary_data_size": size}}
        head = json.dumps({"inputs": [tensor]}).encode()
        headers = {HEADER: length or str(len(head))}
        reply = client.post(infer_url, content=head + data, headers=headers)
        assert reply.status_code == 400
        assert words in reply.json()["error"]
    assert not scripted_container.requests


def test_text_outside_ascii_does_not_grow_on_its_way(scripted_url, scripted_container):
    tensor = {"name": "text_input", "datatype": "BYTES", "shape": [1], "data": ["語" * 180_000]}
    body = json.dumps({"inputs": [tensor]}, ensure_ascii=False).encode()
    assert client.post(f"{scripted_url}/v2/models/m/infer", content=body).status_code == 200
    assert len(scripted_container.requests[0].body) <= len(body)
