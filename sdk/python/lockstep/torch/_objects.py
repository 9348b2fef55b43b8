"""The objects in a state_dict that a checkpoint has no kind for, as plain values and back.

Each becomes a dict with the key "@object". Loading imports nothing, and calls no constructor.
"""

import dataclasses
import enum
import functools
import inspect
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from typing import Any

import torch

from lockstep._errors import wrong_setting

_MARK = "@object"
_FACTORIES = {each.__name__: each for each in (dict, list, set, int, float)}

# By name: the class, its plain value, and the way back.
_KINDS: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "Size": (torch.Size, list, torch.Size),
    "dtype": (torch.dtype, lambda x: str(x).removeprefix("torch."), lambda x: vars(torch)[x]),
    "device": (torch.device, lambda x: x.type, torch.device),
    "complex": (complex, lambda x: [x.real, x.imag], lambda x: complex(*x)),
    "range": (range, lambda x: [x.start, x.stop, x.step], lambda x: range(*x)),
    "frozenset": (frozenset, set, frozenset),
    "deque": (deque, lambda x: [list(x), x.maxlen], lambda x: deque(*x)),
    "Generator": (
        torch.Generator,
        lambda x: [x.device.type, x.get_state()],
        lambda x: torch.Generator(x[0]).set_state(x[1]),
    ),
}


def _is_of_the_program(value: object) -> bool:
    """A job that resumes has made it anew, and keeps its own."""
    kinds = (functools.partial, type, torch.optim.Optimizer, torch.nn.Module)
    return inspect.isroutine(value) or isinstance(value, kinds)


def flatten(value: Any, within: tuple[int, ...] = ()) -> Any:
    kind, inner = type(value), (*within, id(value))
    if _is_of_the_program(value) or id(value) in within:
        return {_MARK: "kept"}
    if kind in (dict, OrderedDict, Counter):
        if any(isinstance(key, torch.Tensor) for key in value):
            raise wrong_setting(
                "a state_dict has tensors as keys, which no other process can match"
            )
        return kind({key: flatten(member, inner) for key, member in value.items()})
    if kind in (list, tuple):
        return kind(flatten(item, inner) for item in value)
    if kind is defaultdict:
        factory = getattr(value.default_factory, "__name__", "")
        return {_MARK: "defaultdict", "factory": factory, "value": flatten(dict(value), inner)}
    for name, (known, plain, _) in _KINDS.items():
        if kind is known:
            return {_MARK: name, "value": flatten(plain(value), inner)}
    if isinstance(value, enum.Enum):
        fields: Any = value.name
    elif isinstance(value, tuple):
        fields = list(value)
    elif dataclasses.is_dataclass(value):
        fields = {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    elif isinstance(value, torch.Tensor | dict | list) or not hasattr(value, "__dict__"):
        return value
    else:
        fields = vars(value)
    path = [kind.__module__, kind.__qualname__]
    return {_MARK: "instance", "class": path, "value": flatten(fields, inner)}


def unflatten(saved: Any, present: Any, owner: object) -> Any:
    """`present` is what the owner's state_dict now has in that place, or None."""
    if type(saved) in (list, tuple):
        items = list(present) if isinstance(present, list | tuple) else []
        items += [None] * (len(saved) - len(items))
        return type(saved)(unflatten(*pair, owner) for pair in zip(saved, items, strict=False))
    if not isinstance(saved, dict):
        return saved
    if _MARK not in saved:
        own = present if isinstance(present, dict) else {}
        return type(saved)({key: unflatten(saved[key], own.get(key), owner) for key in saved})
    kind = saved[_MARK]
    if kind == "instance":
        return _instance(saved, present, owner)
    if kind == "kept" and present is None:
        raise _cannot_restore(owner, "a function, a module or an optimiser")
    if kind == "kept":
        return present
    value = unflatten(saved["value"], present, owner)
    if kind == "defaultdict":
        factory = getattr(present, "default_factory", _FACTORIES.get(saved["factory"]))
        return defaultdict(factory, value)
    return _KINDS[kind][2](value)


def _instance(saved: dict[str, Any], present: Any, owner: object) -> Any:
    module, name = saved["class"]
    is_present = type(present).__qualname__ == name
    kind: Any = type(present) if is_present else sys.modules.get(module)
    for word in () if is_present else name.split("."):
        kind = getattr(kind, "__dict__", {}).get(word)
    if not isinstance(kind, type):
        raise _cannot_restore(owner, f"a {name}")
    if issubclass(kind, enum.Enum):
        return kind[saved["value"]]
    if issubclass(kind, tuple):
        return tuple.__new__(kind, unflatten(saved["value"], present, owner))
    is_owners = module.partition(".")[0] == type(owner).__module__.partition(".")[0]
    if not (is_present or is_owners or dataclasses.is_dataclass(kind)):
        raise _cannot_restore(owner, f"a {name}")
    made = present if is_present else object.__new__(kind)
    for key, member in saved["value"].items():
        object.__setattr__(made, key, unflatten(member, getattr(made, key, None), owner))
    return made


def _cannot_restore(owner: object, what: str) -> Exception:
    return wrong_setting(
        f"the saved state of {type(owner).__name__} has {what}, which this program has not made. "
        "Make it before the job resumes, or give state_dict() plain values in its place."
    )
