"""The process that touches the device, so that a crash or a hang ends only this.

It reads one JSON request a line, and answers in JSON lines.
"""

from __future__ import annotations

import faulthandler
import json
import os
import resource
import sys
from dataclasses import asdict
from typing import Any

from phisdk.core.errors import PhiError
from phisdk.core.place import Place
from phisdk.dispatch.config import config
from phisdk.dispatch.discovery import get_backend, get_runtime
from phisdk.testing import runtime_checks
from phisdk.testing.guards import guarding
from phisdk.testing.suite import Suite


def _is_healthy(place: Place) -> bool:
    """On some devices, every call fails once one kernel has."""
    try:
        runtime_checks.round_trip(str(place))
    except PhiError:
        return False
    return True


def _peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def main() -> None:
    # Whatever a kernel prints goes to the log, and never among the answers.
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    faulthandler.enable()
    setup = json.loads(sys.stdin.readline())

    def send(**message: Any) -> None:
        answers.write(json.dumps(message) + "\n")

    def announce(case: str, script: str) -> None:
        send(case=case, script=script)
        faulthandler.dump_traceback_later(setup["timeout"], exit=True)

    faulthandler.dump_traceback_later(max(setup["timeout"], 600), exit=True)
    try:
        suite = Suite(Place(setup["place"]), setup["checks"])
    except PhiError as error:
        send(error=str(error))
        return
    send(done=True, compiles=get_backend(suite.place).kernel_compiler is not None)
    opening_bytes = _peak_bytes()
    with guarding(get_runtime(suite.place)), config(fallback="allow", force_fallback=[]):
        faulthandler.cancel_dump_traceback_later()
        for request in map(json.loads, sys.stdin):
            if "run" in request:
                send(excuse=suite.excuse(*request["run"].split("/")))
                result = suite.run(request["run"], announce)
                healthy = not result.failures or _is_healthy(suite.place)
                send(
                    done=True,
                    result=asdict(result),
                    healthy=healthy,
                    grown_bytes=_peak_bytes() - opening_bytes,
                )
            else:
                send(done=True, names=suite.names(request["ops"], request["dtypes"]))
            faulthandler.cancel_dump_traceback_later()


if __name__ == "__main__":
    main()
