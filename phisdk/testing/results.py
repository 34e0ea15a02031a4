"""What the kit found, as objects, JSON and JUnit XML."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any
from xml.etree import ElementTree

from phisdk.core.errors import PhiError

ROUTES = ("native", "decomposed", "fallback")
FAILING = ("wrong", "crashed")
STATUSES = (*ROUTES, "passed", "expected", *FAILING)


class Mismatch(PhiError, AssertionError):
    """A backend did not behave as the reference does."""

    kernels: tuple[str, ...] = ()
    """The ops whose kernels ran."""


@dataclass
class Failure:
    case: str
    message: str
    script: str
    """A program that fails in the same way."""

    def __str__(self) -> str:
        return f"{self.case}: {self.message}\n\n{self.script}"


@dataclass
class Result:
    """One op in one dtype, named "add/float32", or one runtime check, named "runtime/offsets"."""

    name: str
    status: str
    cases: int = 0
    routes: dict[str, int] = field(default_factory=dict)
    """How many of the cases that passed took each route."""
    failures: list[Failure] = field(default_factory=list)
    note: str = ""
    """Why it falls back, or why it is expected to fail."""
    seconds: float = 0
    reached: dict[str, bool] = field(default_factory=dict)
    """For each written kernel that may decline a call, whether it accepted any case."""

    @property
    def ok(self) -> bool:
        return self.status not in FAILING


@dataclass
class Report:
    place: str
    results: list[Result]
    seconds: float = 0
    needless_expectations: list[str] = field(default_factory=list)
    """Checks that passed, though the backend expects them to fail."""

    @property
    def ok(self) -> bool:
        return all(result.ok for result in self.results)

    @property
    def counts(self) -> dict[str, int]:
        found = Counter(result.status for result in self.results)
        return {status: found[status] for status in STATUSES}

    @property
    def untested_kernels(self) -> list[str]:
        """Those that no case reached, so that nothing here vouches for them."""
        reached: Counter[str] = Counter()
        for result in self.results:
            op = result.name.partition("/")[0]
            reached.update({f"{kernel} ({op})": ran for kernel, ran in result.reached.items()})
        return [kernel for kernel, count in reached.items() if not count]

    def as_json(self) -> dict[str, Any]:
        summary = {"ok": self.ok, "counts": self.counts, "untested_kernels": self.untested_kernels}
        return summary | asdict(self)

    def as_junit(self) -> str:
        counts = self.counts
        suite = ElementTree.Element(
            "testsuite",
            name=f"phisdk conform {self.place}",
            tests=str(len(self.results)),
            failures=str(counts["wrong"]),
            errors=str(counts["crashed"]),
            skipped=str(counts["expected"]),
            time=f"{self.seconds:.3f}",
        )
        for result in self.results:
            group, name = result.name.split("/")
            case = ElementTree.SubElement(
                suite, "testcase", classname=group, name=name, time=f"{result.seconds:.3f}"
            )
            if result.status == "expected":
                ElementTree.SubElement(case, "skipped", message=_printable(result.note))
            elif not result.ok:
                tag = "failure" if result.status == "wrong" else "error"
                message = _printable(result.failures[0].message)
                detail = ElementTree.SubElement(case, tag, message=message)
                detail.text = _printable("\n\n".join(map(str, result.failures)))
            ElementTree.SubElement(case, "system-out").text = result.status
        return ElementTree.tostring(suite, "unicode")


def _printable(text: str) -> str:
    """XML cannot hold the control characters that a crashing driver may print."""
    return re.sub("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]", "?", text)
