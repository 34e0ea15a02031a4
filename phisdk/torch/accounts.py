"""A device's memory accounts, under the names that `torch.cuda.memory_stats` gives them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from phisdk.core.allocator import Account, Accounts
from phisdk.core.runtime import Runtime

_SUMMARY_ROWS = {
    "allocated_bytes": "Allocated bytes",
    "requested_bytes": "Requested bytes",
    "reserved_bytes": "Reserved bytes",
    "allocation": "Allocations",
    "segment": "Reserved segments",
}
_SUMMARY_COLUMNS = {
    "current": "Current",
    "peak": "Peak",
    "allocated": "Total allocated",
    "freed": "Total freed",
}


def _accounts(runtime: Runtime) -> Accounts:
    if not runtime.arrays:
        return runtime.allocator.accounts()
    stats = runtime.memory_stats()  # An array library reports only bytes.
    allocated = Account(stats.allocated, stats.peak)
    reserved = Account(stats.reserved, stats.peak_reserved)
    return Accounts(requested_bytes=allocated, allocated_bytes=allocated, reserved_bytes=reserved)


def _figures(account: Account) -> dict[str, int]:
    return account._asdict() | {"allocated": account.current + account.freed}


def nested(runtime: Runtime) -> dict[str, Any]:
    accounts, nothing = _accounts(runtime), Account()
    # A released block can be reused at once, so none is active without being allocated. Blocks
    # are never split, and all come from one pool.
    kinds = {
        "allocation": accounts.blocks,
        "active": accounts.blocks,
        "segment": accounts.reserved_blocks,
        "inactive_split": nothing,
        "allocated_bytes": accounts.allocated_bytes,
        "active_bytes": accounts.allocated_bytes,
        "requested_bytes": accounts.requested_bytes,
        "reserved_bytes": accounts.reserved_bytes,
        "inactive_split_bytes": nothing,
    }
    stats: dict[str, Any] = {
        kind: {"all": _figures(one), "large_pool": _figures(one), "small_pool": _figures(nothing)}
        for kind, one in kinds.items()
    }
    return stats | {
        "num_alloc_retries": runtime.retries,
        "num_ooms": runtime.failed_retries,
        "num_device_alloc": stats["segment"]["all"]["allocated"],
        "num_device_free": stats["segment"]["all"]["freed"],
        "num_sync_all_streams": 0,
        "max_split_size": -1,
        "oversize_allocations": _figures(nothing),
        "oversize_segments": _figures(nothing),
    }


def flattened(stats: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, int]]:
    for name, value in sorted(stats.items()):
        if isinstance(value, Mapping):
            yield from flattened(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def summary(runtime: Runtime, title: str) -> str:
    stats = nested(runtime)
    lines = [
        f"Memory summary of {title}",
        f"Out-of-memory errors: {stats['num_ooms']}, retries: {stats['num_alloc_retries']}",
        " " * 18 + "".join(f"{heading:>18}" for heading in _SUMMARY_COLUMNS.values()),
    ]
    for kind, label in _SUMMARY_ROWS.items():
        figures = (f"{stats[kind]['all'][column]:>18,}" for column in _SUMMARY_COLUMNS)
        lines.append(f"{label:<18}{''.join(figures)}")
    return "\n".join(lines) + "\n"
