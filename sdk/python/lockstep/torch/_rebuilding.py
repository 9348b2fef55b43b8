"""Makes a torch DataLoader anew, as its own class, with another dataset and batch sampler."""

import inspect
import re
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader, Sampler

from lockstep._errors import wrong_setting

_Kind = inspect.Parameter
_STANDARD = inspect.signature(DataLoader.__init__).parameters

# What a loader with a batch sampler must have.
_UNBATCHED = {"batch_size": 1, "shuffle": False, "sampler": None, "drop_last": False}


def _constructors(loader: DataLoader[Any]) -> list[list[inspect.Parameter]]:
    """The parameters of each, from its own class up, for as long as they pass **kwargs on."""
    found = []
    for base in type(loader).__mro__:
        if "__init__" in vars(base):
            found.append(list(inspect.signature(vars(base)["__init__"]).parameters.values())[1:])
            if all(parameter.kind is not _Kind.VAR_KEYWORD for parameter in found[-1]):
                break
    return found


def rebuild(loader: DataLoader[Any], **replaced: Any) -> DataLoader[Any]:
    """`replaced` has at least the dataset and the batch_sampler."""
    kind = type(loader).__qualname__
    constructors = _constructors(loader)
    names = {parameter.name for parameters in constructors for parameter in parameters}
    if "batch_sampler" not in names:
        raise wrong_setting(
            f"cannot rebuild {kind} with Lockstep's sampler: its constructor takes no "
            '"batch_sampler". Give it **kwargs, and pass those on to DataLoader.'
        )

    arguments: dict[str, Any] = {}
    lost: list[str] = []
    for parameters in constructors:
        is_standard = parameters == list(_STANDARD.values())[1:]
        for parameter in parameters:
            name = parameter.name
            if parameter.kind in (_Kind.VAR_POSITIONAL, _Kind.VAR_KEYWORD) or name in (
                *arguments,
                *lost,
            ):
                continue
            kept = [each for each in (name, f"_{name}") if hasattr(loader, each)]
            if name not in replaced and name not in _UNBATCHED and not kept:
                lost.append(name)
                continue
            value = (_UNBATCHED | replaced).get(name, getattr(loader, kept[0]) if kept else None)
            # A subclass may set what is left at its default.
            if not is_standard or (value is not parameter.default and name not in _UNBATCHED):
                arguments[name] = replaced["dataset"] if value is loader.dataset else value

    def cannot_recover(lost: list[str]) -> Exception:
        return wrong_setting(
            f"cannot rebuild {kind} with Lockstep's sampler: its constructor's "
            f"{', '.join(map(repr, lost))} cannot be recovered. Keep each argument in an attribute "
            f"of the same name, as in `self.{lost[0]} = {lost[0]}`."
        )

    # The first parameter may be the dataset under another name, which is checked below.
    own = constructors[0]
    is_guessed = lost == [own[0].name] and all(
        each.name != "dataset" and each.kind is not _Kind.VAR_POSITIONAL for each in own
    )
    if is_guessed:
        arguments[lost[0]] = arguments.pop("dataset", replaced["dataset"])
    elif lost:
        raise cannot_recover(lost)

    try:
        rebuilt = _construct(type(loader), arguments)
    except (TypeError, ValueError) as error:
        if is_guessed:
            raise cannot_recover(lost) from error
        raise wrong_setting(f"cannot rebuild {kind} with Lockstep's sampler: {error}") from error
    for name in ("dataset", "batch_sampler"):
        if getattr(rebuilt, name) is not replaced[name]:
            raise wrong_setting(
                f"cannot rebuild {kind} with Lockstep's sampler: its constructor does not pass "
                f'"{name}" on to DataLoader as it is'
            )
    # The constructor may have transformed an argument twice, or the user may have changed one.
    for name, value in vars(loader).items():
        is_of_old_order = isinstance(value, Iterator | Sampler) or value is loader.dataset
        if name not in (*_UNBATCHED, *replaced, "_iterator") and not is_of_old_order:
            vars(rebuilt)[name] = value
    return rebuilt


def _construct(kind: type[DataLoader[Any]], arguments: dict[str, Any]) -> DataLoader[Any]:
    """Leaves out the arguments that the subclass itself gives to its base."""
    while True:
        try:
            return kind(**arguments)
        except TypeError as error:
            twice = re.search(r"multiple values for (?:keyword )?argument '(\w+)'", str(error))
            if not twice or twice[1] not in arguments:
                raise
            del arguments[twice[1]]
