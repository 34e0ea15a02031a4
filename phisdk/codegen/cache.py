"""Compiled kernels on disk, shared by one user's processes. Any failure here is only a miss."""

from __future__ import annotations

import contextlib
import hashlib
import os
import stat
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import platformdirs

_T = TypeVar("_T")

LIMIT = 256 << 20
_DIGEST_BYTES = hashlib.sha256().digest_size


def cached_binary(key: str, build: Callable[[], bytes], load: Callable[[bytes], _T]) -> _T:
    """`load(build())`, where what `build` returns is kept on disk under `key`."""
    disk = DiskCache()
    if (binary := disk.get(key)) is not None:
        # A driver refuses a binary that it has outgrown.
        with contextlib.suppress(Exception):
            return load(binary)
    binary = build()
    loaded = load(binary)
    disk.put(key, binary)
    return loaded


class DiskCache:
    """Bytes by text key. Past `limit` bytes, the least recently used entries go."""

    def __init__(self, limit: int = LIMIT) -> None:
        root = os.environ.get("PHISDK_CACHE_DIR") or platformdirs.user_cache_path("phisdk")
        self.folder, self.limit = Path(root, "binaries"), limit

    def get(self, key: str) -> bytes | None:
        with contextlib.suppress(OSError):
            path = self._path(key)
            entry = path.read_bytes()
            digest, payload = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
            if digest == _digest(key, payload):
                os.utime(path)
                return payload
        return None

    def put(self, key: str, payload: bytes) -> None:
        with contextlib.suppress(OSError):
            path = self._path(key)
            descriptor, unfinished = tempfile.mkstemp(dir=self.folder)
            try:
                with open(descriptor, "wb") as file:
                    file.write(_digest(key, payload) + payload)
                os.replace(unfinished, path)
            except BaseException:
                os.unlink(unfinished)
                raise
            # Listing the folder costs more than a small kernel, so one entry in 16 pays for it.
            if len(payload) * 256 > self.limit or path.name.startswith("0"):
                self._evict()

    def _path(self, key: str) -> Path:
        """Entries are executed, so the folder counts only if nobody else can write to it."""
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        status = self.folder.stat()
        if os.name == "posix" and (
            status.st_uid != os.getuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
        ):
            raise PermissionError(f"other users can write to {self.folder}")
        return self.folder / _digest(key).hex()

    def _evict(self) -> None:
        entries = []
        for entry in os.scandir(self.folder):
            with contextlib.suppress(FileNotFoundError):
                entries.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
        total = 0
        for _, size, path in sorted(entries, reverse=True):
            total += size
            if total > self.limit:
                Path(path).unlink(missing_ok=True)


def _digest(key: str, payload: bytes = b"") -> bytes:
    return hashlib.sha256(hashlib.sha256(key.encode()).digest() + payload).digest()
