"""The Open Inference Protocol's bodies, with its binary extension, for the server and the client.

Two additions let it carry any signature. A dtype that the protocol lacks goes by TensorFlow's
name, and JSON `data` with no `datatype` takes the signature's dtype and the shape of its nesting.
"""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Annotated, Any

import orjson
from pydantic import BaseModel, ConfigDict, Field

from ..tensor import DType, InvalidArgumentError
from ..tensor.buffers import Buffer, check_shape, to_buffer
from ..tensor.dtypes import Array
from ..tensor.source import about
from ..tensor.values import is_typed, to_array
from .binary import Body, checked_tensor, encode_json, frame, plain_json
from .json import tensor_to_json
from .schemas import Answer, WaitQuery


@cache
def datatype(dtype: DType) -> str:
    try:
        return dtype.spelling("oip")
    except InvalidArgumentError:
        return dtype.name


_DTYPES = {datatype(dtype): dtype for dtype in DType.all() if dtype.kind != "opaque"}


class _Message(BaseModel):
    model_config = ConfigDict(strict=True)


class _TensorParameters(_Message):
    # Another parameter belongs to an extension that we lack, and would change the answer.
    model_config = ConfigDict(extra="forbid")

    binary_data_size: Annotated[int, Field(ge=0)] | None = None
    binary_data: bool | None = None
    content_type: str | None = Field(None, description="A hint that some clients send; unused.")


class Wanted(_Message):
    name: str
    parameters: _TensorParameters | None = None


class Tensor(Wanted):
    datatype: str | None = None
    shape: list[int] | None = None
    data: Any = Field(None, description="Row-major values, flat or nested.")


class _Parameters(_Message):
    signature_name: str | None = Field(None, description="By default `serving_default`.")
    binary_data_output: bool = False


class Infer(_Message):
    id: str | None = None
    parameters: _Parameters | None = None
    inputs: list[Tensor]
    outputs: list[Wanted] | None = None

    def wanted(self, names: Sequence[str]) -> dict[str, bool]:
        """The outputs to send, out of `names`, and whether each goes as bytes."""
        binary = self.parameters is not None and self.parameters.binary_data_output
        if not self.outputs:
            return dict.fromkeys(names, binary)
        found: dict[str, bool] = {}
        for output in self.outputs:
            if output.name not in names:
                known = ", ".join(map(repr, names))
                raise InvalidArgumentError(f"no output named {output.name!r}; there are: {known}")
            asked = None if output.parameters is None else output.parameters.binary_data
            found[output.name] = binary if asked is None else asked
        return found


class _OutputParameters(_TensorParameters):
    model_config = ConfigDict(extra="ignore")  # A later server may add some.


class Output(Tensor):
    parameters: _OutputParameters | None = None  # pyright: ignore[reportIncompatibleVariableOverride]


class Inference(Answer):
    model_config = ConfigDict(protected_namespaces=())

    model_name: str
    model_version: str
    id: str | None = None
    parameters: dict[str, Any] = Field(description="Has `revision`.")
    outputs: list[Output]


class MetadataQuery(WaitQuery):
    signature_name: str = "serving_default"


def decode_tensors(tensors: Sequence[Tensor], rest: memoryview) -> dict[str, Any]:
    """Arrays by name, or JSON values where no datatype is given. `rest` follows the JSON."""
    values: dict[str, Any] = {}
    for tensor in tensors:
        size = None if tensor.parameters is None else tensor.parameters.binary_data_size
        with about(tensor.name):
            if tensor.name in values:
                raise InvalidArgumentError("it is given twice; keep one")
            if (size is None) == (tensor.data is None):
                raise InvalidArgumentError("expected one of data and parameters.binary_data_size")
            if size is not None and size > len(rest):
                raise InvalidArgumentError(
                    f"binary_data_size is {size}, but {len(rest)} bytes remain; check it, and the "
                    "Inference-Header-Content-Length header"
                )
            values[tensor.name] = _decode(tensor, None if size is None else rest[:size])
        rest = rest[size or 0 :]
    if len(rest):
        raise InvalidArgumentError(f"{len(rest)} bytes follow the last tensor; check the sizes")
    return values


def _decode(tensor: Tensor, data: memoryview | None) -> Any:
    if data is None and tensor.datatype is None and tensor.shape is None:
        return tensor.data
    dtype = _DTYPES.get(tensor.datatype or "")
    if tensor.shape is None or dtype is None:
        raise InvalidArgumentError(
            f"expected a shape and a datatype such as FP32, INT64 or BYTES, found {tensor.shape} "
            f"and {tensor.datatype!r}"
        )
    shape = tuple(tensor.shape)
    check_shape(shape)
    if data is not None:
        return checked_tensor(data, dtype, shape)
    value = to_array(tensor.data, dtype)
    if value.shape not in (shape, (math.prod(shape),)):
        raise InvalidArgumentError(
            f"data of shape {list(value.shape)} is neither flat nor nested as shape {tensor.shape}"
        )
    return value.reshape(shape)


def encode_request(inputs: Mapping[str, Any], signature: str | None) -> tuple[Body, dict[str, str]]:
    """Arrays go as bytes, and plain Python values as JSON for the server to give a dtype."""
    payloads: list[Buffer | Array] = []
    tensors: list[dict[str, Any]] = []
    for name, value in inputs.items():
        with about(name):
            if is_typed(value):
                tensors.append(_encode(name, to_array(value), payloads.append))
            else:
                text = json.dumps(value, default=plain_json)  # It keeps NaN and any integer.
                tensors.append({"name": name, "data": orjson.Fragment(text)})
    parameters = {"signature_name": signature, "binary_data_output": True}
    return _frame({"parameters": parameters, "inputs": tensors}, payloads)


def decode_answer(header: bytes, rest: memoryview) -> tuple[Inference, dict[str, Array]]:
    answer = Inference.model_validate_json(header)
    return answer, decode_tensors(answer.outputs, rest)


def encode_answer(
    fields: Mapping[str, Any], outputs: Mapping[str, Array], wanted: Mapping[str, bool]
) -> tuple[Body, dict[str, str]]:
    payloads: list[Buffer | Array] = []
    tensors = [
        _encode(name, outputs[name], payloads.append if binary else None)
        for name, binary in wanted.items()
    ]
    return _frame({**fields, "outputs": tensors}, payloads)


def _encode(
    name: str, value: Array, as_bytes: Callable[[Buffer | Array], None] | None
) -> dict[str, Any]:
    tensor = {"name": name, "datatype": datatype(DType.of(value.dtype)), "shape": value.shape}
    if not as_bytes:
        return tensor | {"data": tensor_to_json(value.reshape(-1), quote_non_finite=False)}
    payload = to_buffer(value) if value.dtype.hasobject else value
    as_bytes(payload)
    return tensor | {"parameters": {"binary_data_size": payload.nbytes}}


def _frame(content: Any, payloads: list[Buffer | Array]) -> tuple[Body, dict[str, str]]:
    return frame(orjson.dumps(content), payloads) if payloads else encode_json(content)
