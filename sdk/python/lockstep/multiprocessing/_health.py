"""The health check after a child's failure, where no launcher runs it."""

import sys
from collections.abc import Mapping
from typing import Any

from lockstep import _core
from lockstep.multiprocessing._command import ask


def examine(variables: Mapping[str, str]) -> dict[str, Any]:
    try:
        return dict(ask("doctor", variables=variables))
    except (_core.Error, OSError) as error:
        finding = {"check": "lockstep doctor", "status": "unknown", "detail": str(error)}
        return {"backend": None, "healthy": None, "findings": [finding]}


def report(failure: str, verdict: Mapping[str, Any]) -> None:
    outcome = {
        True: "has found no hardware fault",
        False: "has found a hardware fault",
        None: "could not run",
    }[verdict["healthy"]]
    shown = ("unknown",) if verdict["healthy"] is None else ("fault", "note")
    lines = [f"lockstep: {failure}, and the health check {outcome}\n"] + [
        f"  {each['status']:9}{each['check']}: {each['detail']}\n"
        for each in verdict["findings"]
        if each["status"] in shown
    ]
    print("".join(lines), end="", file=sys.stderr, flush=True)
