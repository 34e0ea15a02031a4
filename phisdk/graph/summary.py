"""One program's explanation as data, and as text."""

from __future__ import annotations

from typing import NamedTuple

from phisdk.core.place import Place


def printable(text: str) -> str:
    """A name from a user's model may hold line breaks or a terminal's control codes."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


class Launch(NamedTuple):
    place: Place
    op: str
    call: str
    kernel: str
    parts: tuple[str, ...]
    """The ops that were fused into it."""
    source: str
    """The module of the user's model that it comes from."""
    reason: str

    def __str__(self) -> str:
        fused = self.parts and f"fuses {' '.join(self.parts)}"
        details = filter(None, [fused, self.source and f"in {self.source}", self.reason])
        return f"{self.place!s:<10} {'  # '.join([self.call, *details])}"  # type: ignore[list-item]


class Transfer(NamedTuple):
    """A step of `kind` "transfer" crosses between places. Others cast or lay out afresh."""

    kind: str
    source: Place
    target: Place
    nbytes: int
    what: str
    reason: str
    kept: bool
    """Whether its result is kept between runs, as long as its source is not written to."""

    @property
    def title(self) -> str:
        crosses = self.source is not self.target
        return f"{self.source} to {self.target}" if crosses else f"{self.kind} on {self.source}"

    def __str__(self) -> str:
        kept = ", kept between runs" if self.kept else ""
        return f"{'':<10} {self.title}: {self.what}, {self.nbytes:,} bytes{kept}  # {self.reason}"


class Summary(NamedTuple):
    recorded: int
    """How many ops the program had before the passes."""
    runs: int
    steps: list[Launch | Transfer]
    folded: list[Launch | Transfer]
    """The steps that run again only when a weight changes."""

    @property
    def launches(self) -> int:
        return sum(isinstance(step, Launch) for step in self.steps)

    @property
    def bytes_moved(self) -> int:
        """Between places, in one warm run."""
        transfers = [step for step in self.steps if isinstance(step, Transfer) and not step.kept]
        return sum(step.nbytes for step in transfers if step.source is not step.target)

    def __str__(self) -> str:
        lines = [
            f"{self.recorded:,} ops in {self.launches:,} launches, {self.bytes_moved:,} bytes "
            f"moved a run, run {self.runs:,} time(s)"
        ]
        if self.folded:
            lines += ["Once, and again when a weight changes:", *(f"  {x}" for x in self.folded)]
            lines += ["Each run:"]
        return "\n".join(map(printable, [*lines, *(f"  {step}" for step in self.steps)]))
