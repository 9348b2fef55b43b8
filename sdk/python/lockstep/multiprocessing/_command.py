"""Asks the `lockstep` program, so that this process's Env need not start."""

import json
import os
import signal
import subprocess
from collections.abc import Mapping
from typing import Any

from lockstep import _core
from lockstep._errors import wrong_setting
from lockstep._life_cycle import COMMAND

ENDING_SIGNALS = set(map(signal.Signals, _core.ending_signals))
STOPPED_STATUS = 75


def ask(*words: str, variables: Mapping[str, str] | None = None) -> Any:
    answer = subprocess.run(
        [COMMAND, *words, "--json"],
        env=variables,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="surrogateescape",
        encoding="utf-8",
    )
    try:
        return json.loads(answer.stdout)  # Status 1 comes with a report too.
    except ValueError:
        raise wrong_setting(
            answer.stderr.strip().removeprefix("lockstep: ")
            or f"`lockstep {' '.join(words)}` {describe_ending(answer.returncode)}"
        ) from None


def describe_ending(status: int) -> str:
    return f"exited with status {status}" if status >= 0 else f"was killed by signal {-status}"


def read_settings() -> dict[str, Any]:
    """All but the backend. With an accelerator's, the command would load its driver."""
    shown = ask("config", "show", variables=dict(os.environ, LOCKSTEP_BACKEND="cpu"))
    return {key: entry["value"] for key, entry in shown.items() if key != "backend"}


def chosen_backend() -> str:
    if _core.env.has_started:
        return _core.env.backend
    named = os.environ.get("LOCKSTEP_BACKEND", "").strip()
    return (named or ask("config", "show")["backend"]["value"]).lower()


def accelerators_of(backend: str) -> list[dict[str, Any]]:
    """The devices, as `lockstep inspect` describes them. The CPU has none."""
    if backend == "cpu":
        return []
    if backend == "auto":
        ready = sorted(each["name"] for each in ask("plugins") if each["status"] == "ready")
        lists = map(accelerators_of, ready)
        return next((each for each in lists if each and each[0]["accelerator"]), [])
    plugin = ask("inspect", backend)
    if plugin["status"] != "ready":
        raise wrong_setting(f"the {backend} backend has no devices: {plugin['reason']}")
    return list(plugin["devices"])
