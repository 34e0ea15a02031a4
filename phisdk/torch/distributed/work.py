"""A collective in progress."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist


class Work(dist.Work):
    """Waits for `pending`, then runs each of `steps`, which put the results in their place."""

    def __init__(
        self, pending: Iterable[Any], steps: Iterable[Callable[[], Any]] = (), result: Any = ()
    ) -> None:
        super().__init__()
        self._pending = [work for work in pending if work is not None]
        self._steps, self._result = list(steps), list(result)

    def wait(self, timeout: timedelta | None = None) -> bool:
        while self._pending:
            work = self._pending[0]
            work.wait(timeout) if timeout and isinstance(work, dist.Work) else work.wait()
            del self._pending[0]
        while self._steps:
            self._steps.pop(0)()
        return True

    def is_completed(self) -> bool:
        polled = (work for work in self._pending if isinstance(work, dist.Work))
        return all(work.is_completed() for work in polled) and self.wait()

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._result

    def get_future(self) -> torch.futures.Future[Any]:
        """Already complete, since results reach the device only in a thread that waits."""
        future: torch.futures.Future[Any] = torch.futures.Future()
        future.set_result(self.result())
        return future


class Arrival(Work):
    """A message from whichever rank sent one."""

    def __init__(self, receiving: Any, target: torch.Tensor, staged: torch.Tensor) -> None:
        super().__init__([receiving], [lambda: target.data.copy_(staged)], [target])
        self._source_rank = receiving._source_rank
