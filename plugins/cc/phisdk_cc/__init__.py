"""This machine's processor, through its C compiler: vector instructions and a pool of threads."""

from __future__ import annotations

from phisdk.plugin import REALS, Backend, CDialect, hookimpl
from phisdk_cc.device import Processor
from phisdk_cc.syntax import SYNTAX


def _load(backend: Backend) -> None:
    backend.generate(CDialect(Processor.compile, Processor.load, Processor.target, SYNTAX))


cc = Backend("cc", Processor, api=1, dtypes=REALS, load=_load)


@hookimpl
def phisdk_backends() -> list[Backend]:
    return [cc]
