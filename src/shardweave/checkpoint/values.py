"""Python values as JSON, so that reading them back can run no code."""

import base64
import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from shardweave.errors import CheckpointError

Json: TypeAlias = "bool | int | float | str | Sequence[Json] | Mapping[str, Json] | None"


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise CheckpointError(f"The checkpoint uses the dtype {name!r}, which this torch lacks.")
    return dtype


def raw(tensor: Tensor) -> memoryview:
    """The tensor's bytes, row-major. Those of a contiguous CPU tensor are its own memory."""
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data


def _base64(data: bytes | memoryview) -> str:
    return base64.b64encode(data).decode()


def encode(value: Any, where: str) -> Json:
    """A user's pytree as JSON. `where` names it in an error.

    Whatever JSON lacks becomes an object with one key, which names its kind.
    """
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        content = _base64(value.tobytes())
        return {"array": [value.dtype.str, np.shape(value), content, np.isscalar(value)]}
    if type(value) is float and not math.isfinite(value):
        return {"float": repr(value)}
    if value is None or type(value) in (bool, int, float, str):
        plain: Json = value
        return plain
    if isinstance(value, Mapping):
        pairs = [[encode(k, where), encode(v, f"{where}[{k!r}]")] for k, v in value.items()]
        return {"dict": pairs}
    if isinstance(value, list | tuple | set):
        items = [encode(item, f"{where}[{index}]") for index, item in enumerate(value)]
        if isinstance(value, list):
            return items
        return {"set" if isinstance(value, set) else "tuple": items}
    if isinstance(value, bytes):
        return {"bytes": _base64(value)}
    if type(value) in (Tensor, nn.Parameter):
        return {"tensor": [dtype_name(value.dtype), list(value.shape), _base64(raw(value))]}
    raise CheckpointError(
        f"Cannot save {where}, a {type(value).__name__}: loading it would mean running code. Use "
        "numbers, text, bytes, containers, arrays and plain tensors, such as a state_dict()."
    )


def decode(data: Json) -> Any:
    """The pytree that `encode` was given."""
    if isinstance(data, list):
        return [decode(item) for item in data]
    if not isinstance(data, dict):
        return data
    ((kind, body),) = data.items()
    if kind == "dict":
        return {decode(key): decode(value) for key, value in body}
    if kind == "tuple":
        return tuple(decode(body))
    if kind == "set":
        return set(decode(body))
    if kind == "float":
        return float(body)
    if kind == "bytes":
        return base64.b64decode(body)
    if kind == "array":
        dtype, shape, content, is_scalar = body
        array = np.frombuffer(base64.b64decode(content), np.dtype(dtype)).reshape(shape).copy()
        return array[()] if is_scalar else array
    dtype, shape, content = body
    tensor = torch.empty(shape, dtype=dtype_named(dtype), device="cpu")
    raw(tensor)[:] = base64.b64decode(content)
    return tensor
