"""How samples become a batch, and how a batch becomes a function's arguments."""

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from lockstep._core import Tensor
from lockstep._errors import wrong_argument
from lockstep._tensors import is_torch_tensor, tensor

_Kind = inspect.Parameter


def like(original: Any, items: list[Any]) -> Any:
    return type(original)(*items) if hasattr(original, "_fields") else type(original)(items)


def collate(samples: Sequence[Any], path: str = "the samples") -> Any:
    """Keeps dicts and tuples, and stacks the arrays and numbers in them. The rest become lists."""
    first = samples[0]
    if isinstance(first, Mapping):
        if any(sample.keys() != first.keys() for sample in samples):
            raise wrong_argument(f"{path} do not all have the keys {list(first)}")
        return {key: collate([s[key] for s in samples], f"{path}[{key!r}]") for key in first}
    if isinstance(first, tuple):
        fields = enumerate(zip(*samples, strict=True))
        return like(first, [collate(field, f"{path}[{place}]") for place, field in fields])
    if is_torch_tensor(first):
        return sys.modules["torch"].stack(list(samples))
    if not isinstance(first, np.ndarray | np.generic | Tensor | int | float | list):
        return list(samples)
    try:
        array = np.array(samples)
    except ValueError:
        raise wrong_argument(
            f"{path} differ in shape. Give the loader a `collate` function that pads them."
        ) from None
    if array.dtype.kind not in "biuf":
        return list(samples)
    is_untyped = array.dtype == np.float64 and not hasattr(first, "dtype")
    return array.astype(np.float32) if is_untyped else array


def map_leaves(batch: Any, convert: Callable[[Any], Any]) -> Any:
    """`convert` is offered each container before its members, and returns what it leaves alone."""
    if (converted := convert(batch)) is not batch:
        return converted
    if isinstance(batch, Mapping):
        members = {key: map_leaves(member, convert) for key, member in batch.items()}
        return batch if all(members[key] is batch[key] for key in members) else members
    if isinstance(batch, tuple | list):
        items = [map_leaves(item, convert) for item in batch]
        is_same = all(new is old for new, old in zip(items, batch, strict=True))
        return batch if is_same else like(batch, items)
    return batch


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "biuf" or is_torch_tensor(value)


def with_tensors(batch: Any) -> Any:
    return map_leaves(batch, lambda leaf: tensor(leaf) if is_array(leaf) else leaf)


def inputs_and_targets(batch: Any) -> tuple[Any, Any]:
    """The two of a pair, or a dict and its "targets". Anything else has no targets."""
    if isinstance(batch, Mapping):
        return batch, batch.get("targets")
    if isinstance(batch, tuple | list) and len(batch) in (1, 2):
        return batch[0], batch[1] if len(batch) == 2 else None
    return batch, None


def required_arguments(function: Callable[..., object]) -> int:
    return sum(
        parameter.kind in (_Kind.POSITIONAL_ONLY, _Kind.POSITIONAL_OR_KEYWORD)
        and parameter.default is _Kind.empty
        for parameter in inspect.signature(function).parameters.values()
    )


class Step:
    """Calls a function with a batch. `described` has its parameters, if it only passes them on."""

    def __init__(
        self, function: Callable[..., Any], described: Callable[..., Any], match_names: bool
    ) -> None:
        self._function = function
        self._name = getattr(described, "__qualname__", repr(described))
        self._parameters = list(inspect.signature(described).parameters.values())
        self._spreads = required_arguments(described) > 1
        self._match_names = match_names

    def __call__(self, batch: Any) -> Any:
        if isinstance(batch, Mapping) and self._match_names:
            return self._call_by_name(batch)
        if isinstance(batch, tuple | list) and (self._spreads or len(batch) == 1):
            return self._function(*batch)
        try:
            return self._function(batch)
        except Exception as error:
            if isinstance(batch, tuple | list):
                error.add_note(
                    f"lockstep: {self._name} needs one argument, so it got the whole batch, a "
                    f"{type(batch).__name__} of {len(batch)}. A torch module that takes only the "
                    "inputs needs a step for this mode, or TorchModel(module, loss)."
                )
            raise

    def _call_by_name(self, batch: Mapping[Any, Any]) -> Any:
        left, by_place, by_name, missing = dict(batch), [], {}, []
        for parameter in self._parameters:
            if parameter.kind is _Kind.VAR_KEYWORD:
                by_name.update({key: left[key] for key in left if isinstance(key, str)})
            elif parameter.kind is _Kind.VAR_POSITIONAL:
                continue
            elif parameter.name not in left and parameter.default is _Kind.empty:
                missing.append(parameter.name)
            elif parameter.kind is _Kind.POSITIONAL_ONLY:
                by_place.append(left.pop(parameter.name, parameter.default))
            elif parameter.name in left:
                by_name[parameter.name] = left.pop(parameter.name)
        if missing:
            raise wrong_argument(
                f"{self._name} needs {', '.join(map(repr, missing))}, but the batch has only "
                f"{', '.join(map(repr, batch))}. With match_names=False, it gets the whole dict."
            )
        return self._function(*by_place, **by_name)
