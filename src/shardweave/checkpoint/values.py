"""Python values as JSON, so that reading them back can run no code."""

import base64
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from shardweave.errors import CheckpointError


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise CheckpointError(f"The checkpoint uses the dtype {name!r}, which this torch lacks.")
    return dtype


def raw(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data


def _text(data: bytes | memoryview) -> str:
    return base64.b64encode(data).decode()


def encode(value: Any, where: str) -> Any:
    """Whatever JSON lacks becomes an object with one key, which names its kind."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        return {
            "array": [value.dtype.str, np.shape(value), _text(value.tobytes()), np.isscalar(value)]
        }
    if type(value) is float and not math.isfinite(value):
        return {"float": repr(value)}
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Mapping):
        return {
            "dict": [[encode(k, where), encode(v, f"{where}[{k!r}]")] for k, v in value.items()]
        }
    if isinstance(value, list | tuple | set):
        items = [encode(item, f"{where}[{index}]") for index, item in enumerate(value)]
        return (
            items
            if isinstance(value, list)
            else {"set" if isinstance(value, set) else "tuple": items}
        )
    if isinstance(value, bytes):
        return {"bytes": _text(value)}
    if type(value) in (Tensor, nn.Parameter):
        return {"tensor": [dtype_name(value.dtype), list(value.shape), _text(raw(value))]}
    raise CheckpointError(
        f"Cannot save {where}, a {type(value).__name__}: loading it would mean running code. Use "
        "numbers, text, bytes, containers, arrays and plain tensors, such as a state_dict()."
    )


def decode(data: Any) -> Any:
    if isinstance(data, list):
        return [decode(item) for item in data]
    if not isinstance(data, dict):
        return data
    ((kind, body),) = data.items()
    if kind == "dict":
        return {decode(key): decode(value) for key, value in body}
    if kind in ("tuple", "set"):
        return (tuple if kind == "tuple" else set)(decode(body))
    if kind == "float":
        return float(body)
    if kind == "bytes":
        return base64.b64decode(body)
    content = base64.b64decode(body[2])
    if kind == "array":
        array = np.frombuffer(content, np.dtype(body[0])).reshape(body[1]).copy()
        return array[()] if body[3] else array
    tensor = torch.empty(body[1], dtype=dtype_named(body[0]), device="cpu")
    raw(tensor)[:] = content
    return tensor
