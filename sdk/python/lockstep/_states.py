"""Python values as checkpoints hold them. Nothing is pickled, so loading one runs no code.

A value that a State has no place for becomes a map with the key "@", which names its kind.
docs/python-training.md lists them.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lockstep._core import Tensor
from lockstep._tensors import is_torch_tensor, tensor

_SEQUENCES: dict[str, Callable[[Any], object]] = {"tuple": tuple, "set": set}
_MAPS: dict[str, type[dict[Any, Any]]] = {
    "dict": dict,
    "OrderedDict": OrderedDict,
    "Counter": Counter,
}


def _raw(array: NDArray[Any]) -> Tensor:
    return tensor(np.frombuffer(array.tobytes(), np.uint8))


def _is_plain_map(value: dict[Any, Any]) -> bool:
    """A State keeps its keys sorted, and the order of a dict may matter."""
    keys = list(value)
    return all(type(key) is str for key in keys) and "@" not in keys and keys == sorted(keys)


def encode(value: Any, path: str = "state", copies: bool = True) -> object:
    """Without `copies`, the result may share PyTorch's tensors, and must be used at once."""
    kind = type(value)
    if value is None or kind in (bool, float, str, Tensor):
        return value
    if kind is int:
        return value if -(2**63) <= value < 2**63 else {"@": "int", "value": str(value)}
    if kind is dict and _is_plain_map(value):
        return {key: encode(member, f"{path}[{key!r}]", copies) for key, member in value.items()}
    if kind in _MAPS.values():
        pairs = [
            [encode(key, path), encode(value[key], f"{path}[{key!r}]", copies)] for key in value
        ]
        return {"@": kind.__name__, "value": pairs}
    if kind in (list, tuple, set):
        items = [encode(item, f"{path}[{place}]", copies) for place, item in enumerate(value)]
        return items if kind is list else {"@": kind.__name__, "value": items}
    if kind is bytes:
        return {"@": "bytes", "value": _raw(np.frombuffer(value, np.uint8))}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        form = {"dtype": value.dtype.str, "shape": list(value.shape)}
        name = "numpy" if isinstance(value, np.ndarray) else "numpy scalar"
        return {"@": name, "value": _raw(np.asarray(value)), **form}
    if is_torch_tensor(value):
        from lockstep._torch_tensors import encode_tensor

        return {"@": "torch", **encode_tensor(value, copies)}
    raise TypeError(
        f"{path} is a {kind.__name__}, which a checkpoint cannot hold. It takes None, numbers, "
        "text, bytes, arrays and tensors, in lists, tuples, sets and dicts."
    )


def decode(state: Any) -> Any:
    if isinstance(state, list):
        return [decode(item) for item in state]
    if not isinstance(state, dict):
        return state
    if "@" not in state:
        return {key: decode(member) for key, member in state.items()}
    kind, value = state["@"], state["value"]
    if kind == "int":
        return int(value)
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](decode(value))
    if kind in _MAPS:
        return _MAPS[kind](dict(decode(value)))
    if kind == "bytes":
        return value.numpy().tobytes()
    if kind in ("numpy", "numpy scalar"):
        array = value.numpy().view(state["dtype"]).reshape(state["shape"])
        return array if kind == "numpy" else array[()]
    if kind == "torch":
        from lockstep._torch_tensors import decode_tensor

        return decode_tensor(state)
    raise ValueError(f"the checkpoint holds a value of the unknown kind {kind!r}")
