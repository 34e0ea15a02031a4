"""The conformance kit: every op and dtype that a backend claims, against the CPU reference."""

from phisdk.testing.calls import check
from phisdk.testing.given import Given
from phisdk.testing.results import Failure, Mismatch, Report, Result
from phisdk.testing.runner import Session, conform

__all__ = ["Failure", "Given", "Mismatch", "Report", "Result", "Session", "check", "conform"]
