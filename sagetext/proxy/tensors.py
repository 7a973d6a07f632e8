"""Triton's binary tensors, which tritonclient sends by default, to and from plain JSON.

SageMaker strips the header that says where a body's JSON ends, so only JSON may pass it.
"""

import json
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from sagetext.contract.errors import ApiError
from sagetext.proxy.messages import Reply

HEADER = "inference-header-content-length"

_FORMATS = {
    "BOOL": "?",
    **{f"INT{bits}": code for bits, code in zip((8, 16, 32, 64), "bhiq", strict=True)},
    **{f"UINT{bits}": code for bits, code in zip((8, 16, 32, 64), "BHIQ", strict=True)},
    **{f"FP{bits}": code for bits, code in zip((16, 32, 64), "efd", strict=True)},
}
_LENGTH = struct.Struct("<I")


@dataclass(frozen=True)
class BinaryOutputs:
    """Which outputs the caller asked to have in binary."""

    default: bool
    by_name: dict[str, bool]

    def wanted(self, name: str) -> bool:
        return self.by_name.get(name, self.default)


def split_body(body: bytes, json_length: str | None) -> tuple[bytes, bytes]:
    """The JSON, and the tensors' bytes after it."""
    if json_length is None:
        return body, b""
    length = json_length.strip()
    if not (length.isascii() and length.isdigit() and len(length) < 10) or int(length) > len(body):
        raise ApiError(
            400,
            "Inference-Header-Content-Length must be the length of the JSON that starts the "
            f"body, and the whole body has {len(body)} bytes.",
        )
    return body[: int(length)], body[int(length) :]


def inline_tensors(payload: dict[str, Any], binary: bytes) -> BinaryOutputs:
    """Move the tensors into `payload`, and take every mention of binary data out of it."""
    offset = 0
    for tensor in _objects(payload.get("inputs")):
        size = _take_parameter(tensor, "binary_data_size")
        if size is None:
            continue
        name = str(tensor.get("name"))[:100]
        if type(size) is not int or not 0 <= size <= len(binary) - offset:
            raise ApiError(400, f"The binary_data_size of input {name!r} does not fit the body.")
        tensor["data"] = _decode(name, str(tensor.get("datatype")), binary[offset : offset + size])
        offset += size
    if offset != len(binary):
        raise ApiError(400, f"{len(binary) - offset} bytes of the body belong to no input.")

    choices = (
        (str(output.get("name")), _take_parameter(output, "binary_data"))
        for output in _objects(payload.get("outputs"))
    )
    by_name = {name: choice is True for name, choice in choices if choice is not None}
    return BinaryOutputs(_take_parameter(payload, "binary_data_output") is True, by_name)


def tensor_reply(body: bytes, outputs: BinaryOutputs) -> Reply:
    if not (outputs.default or any(outputs.by_name.values())):
        return Reply(200, body)
    result = json.loads(body)
    buffers = []
    for tensor in _objects(result.get("outputs")):
        datatype = tensor.get("datatype")
        if outputs.wanted(tensor["name"]) and (datatype == "BYTES" or datatype in _FORMATS):
            buffers.append(_encode(datatype, flat(tensor.pop("data"))))
            tensor.setdefault("parameters", {})["binary_data_size"] = len(buffers[-1])
    head = json.dumps(result).encode()
    return Reply(
        200, b"".join([head, *buffers]), "application/octet-stream", {HEADER: str(len(head))}
    )


def flat(data: Any) -> list[Any]:
    """A tensor's elements, however its lists are nested."""
    return [leaf for one in data for leaf in flat(one)] if isinstance(data, list) else [data]


def _objects(value: Any) -> list[dict[str, Any]]:
    """Anything of another shape is left for the server to refuse."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def _take_parameter(holder: dict[str, Any], name: str) -> Any:
    parameters = holder.get("parameters")
    if not isinstance(parameters, dict) or name not in parameters:
        return None
    value = parameters.pop(name)
    if not parameters:
        del holder["parameters"]
    return value


def _decode(name: str, datatype: str, data: bytes) -> list[Any]:
    if datatype != "BYTES" and datatype not in _FORMATS:
        raise ApiError(
            400, f"Input {name!r} has the datatype {datatype[:20]!r}, which cannot be sent here."
        )
    try:
        if datatype == "BYTES":
            return [item.decode() for item in _byte_strings(data)]
        return [value for (value,) in struct.iter_unpack("<" + _FORMATS[datatype], data)]
    except UnicodeDecodeError:
        raise ApiError(400, f"Input {name!r} is not UTF-8 text. Encode it as UTF-8.") from None
    except struct.error:
        raise ApiError(400, f"The bytes of input {name!r} are not {datatype} elements.") from None


def _byte_strings(data: bytes) -> Iterator[bytes]:
    offset = 0
    while offset < len(data):
        (length,) = _LENGTH.unpack_from(data, offset)
        yield struct.unpack_from(f"{length}s", data, offset + _LENGTH.size)[0]
        offset += _LENGTH.size + length


def _encode(datatype: str, values: list[Any]) -> bytes:
    if datatype == "BYTES":
        return b"".join(_LENGTH.pack(len(item)) + item for item in map(str.encode, values))
    return struct.pack(f"<{len(values)}{_FORMATS[datatype]}", *values)
