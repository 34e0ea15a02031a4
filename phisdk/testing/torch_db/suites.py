"""What the databases are run for, and what is known to differ. This is harmless to import."""

from __future__ import annotations

import fnmatch
import re
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from phisdk.core.errors import InvalidArgumentError

MAIN_SUITE = "float32:values"
_MODES = """
    gradients noncontiguous in-place out errors permuted permuted-gradients second-gradients
    extremes bad-arguments module-training module-permuted-training module-eval module-inference
    module-errors optimizers
"""
SUITES = [
    *(f"{dtype}:values" for dtype in ("float32", "int64", "bool", "float16", "bfloat16")),
    *(f"float32:{mode}" for mode in _MODES.split()),
]
DEFAULT_SUITES = [MAIN_SUITE, "float32:module-training", "float32:optimizers"]
"""One for each database."""
KNOWN_DIFFERENCES = Path(__file__).with_name("exceptions.toml")


def words(texts: Iterable[str]) -> list[str]:
    return re.findall(r"[^,;\s]+", " ".join(texts))


def suite_names(texts: Iterable[str]) -> list[str]:
    """A suite may be named without its dtype, which is then float32."""
    given = [word.lower() for word in words(texts)]
    named = [word if ":" in word or word == "all" else f"float32:{word}" for word in given]
    suites = [suite for word in named for suite in (SUITES if word == "all" else [word])]
    if unknown := [suite for suite in suites if suite not in SUITES]:
        raise InvalidArgumentError(f"there is no suite {unknown[0]!r}; use {', '.join(SUITES)}")
    return list(dict.fromkeys(suites)) or DEFAULT_SUITES


def matches(name: str, patterns: str) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns.split())


@dataclass(frozen=True)
class Difference:
    """Entries that may get `verdict` in some suites. Both are lists of shell patterns."""

    entries: str
    suites: str
    verdict: str
    reason: str


def read_differences(*paths: Path) -> list[Difference]:
    differences = []
    for path in paths:
        try:
            listed = tomllib.loads(path.read_text(encoding="utf-8"))["exception"]
            differences += [Difference(**fields) for fields in listed]
        except (ValueError, KeyError, TypeError) as error:
            raise InvalidArgumentError(
                f"{path} must hold [[exception]] tables with entries, suites, verdict and reason "
                f"({error})"
            ) from None
    return differences


def excuse(differences: Iterable[Difference], entry: str, suite: str, verdict: str) -> str:
    """Why an entry may get this verdict, if it may."""
    for listed in differences:
        applies = matches(suite, listed.suites) and matches(entry, listed.entries)
        if applies and verdict == listed.verdict:
            return listed.reason
    return ""
