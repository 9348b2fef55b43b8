"""The environment that makes a child a job of its own."""

import itertools
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from lockstep import _core
from lockstep.multiprocessing._command import accelerators_of, chosen_backend, read_settings

_ALONE = {
    "LOCKSTEP_RANK": "0",
    "LOCKSTEP_WORLD_SIZE": "1",
    "LOCKSTEP_LOCAL_RANK": "0",
    "LOCKSTEP_LOCAL_WORLD_SIZE": "1",
}

_traces = itertools.count(1)


def variables_of_child() -> dict[str, str]:
    settings = _settings_if_valid()
    variables = dict(os.environ) | _own_trace(settings)
    if (local_rank := _core.launched_local_rank()) is not None:
        variables |= _ALONE
        variables.pop("LOCKSTEP_STORE", None)
        variables.pop("LOCKSTEP_HEARTBEAT", None)
        variables.pop("LOCKSTEP_HEAL", None)
        if device := _device(settings, local_rank):
            variables["LOCKSTEP_DEVICE"] = str(device)
    return variables


def variables_of_job() -> dict[str, str]:
    """For a launcher. Its job gets the trace file, unless this process has a claim to that."""
    has_claim = _core.env.has_started or _core.launched_local_rank() is not None
    return dict(os.environ) | (_own_trace(_settings_if_valid()) if has_claim else {})


def _settings_if_valid() -> dict[str, Any]:
    """A wrong setting is for the child to report, since it may never read it."""
    try:
        return read_settings()
    except _core.Error:
        return {}


def _own_trace(settings: dict[str, Any]) -> dict[str, str]:
    if not settings.get("trace"):
        return {}
    file = Path(settings["trace"])
    name = f"{file.stem}.{os.getpid()}-{next(_traces)}{file.suffix}"
    return {"LOCKSTEP_TRACE": str(file.parent / name)}


def _device(settings: dict[str, Any], local_rank: int) -> int:
    """This rank's. 0 also if the child will find the same without being told."""
    if _core.env.has_started:
        return _core.env.device
    if settings and settings["device"] is None and local_rank > 0:
        with suppress(_core.Error):
            return local_rank % max(1, len(accelerators_of(chosen_backend())))
    return 0
