"""Blocks of bytes under keys, in a shared file that only grows.

Each record has a key, a size and sixteen links, and the digits of a key say which links lead to it. A record
is linked last, once it is whole. So readers need no lock, and a writer that is killed spoils nothing.
"""

import mmap
import os
import shutil
import tempfile
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from dlkit.caching.files import SharedFile
from dlkit.common import distributed
from dlkit.process import machine

KEY_BYTES, NUMBER_BYTES, ENTRY_ALIGNMENT = 16, 8, 16
LINKS_AT = 2 * ENTRY_ALIGNMENT  # after the key and the size
HEAD_BYTES = LINKS_AT + 16 * NUMBER_BYTES
MAPPED_BYTES = 8 * 2**20  # a larger block is mapped, so that only the part that is used gets read
JOINED_BYTES = 2**14  # copying smaller pieces together is quicker than writing each
MOST_MAPS = 32  # at once, as each holds an open file

Block = np.ndarray[Any, np.dtype[np.uint8]]

_maps: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()
_budgets: weakref.WeakSet["Budget"] = weakref.WeakSet()
_stores: weakref.WeakSet["Store"] = weakref.WeakSet()


def default_limit() -> int:
    """Return this rank's part of half of the free memory, or of half of the free disk if that is less."""
    free = min(machine.free_memory(), shutil.disk_usage(tempfile.gettempdir()).free)
    return free // 2 // distributed.local_ranks()


class Budget:
    """The bytes that some stores may take together, counted by all their processes."""

    def __init__(self, limit: int | None) -> None:
        self.is_default, self.limit = limit is None, default_limit() if limit is None else limit
        self.file = SharedFile()
        self.held_elsewhere = 0  # in a trial, by the user's caches
        _budgets.add(self)

    @classmethod
    def of(cls, limit: int | None) -> "Budget":
        """All caches that have no limit of their own share one budget."""
        if limit is None and (shared := _default_budget()):
            shared.limit = default_limit() - shared.held_elsewhere
            return shared
        return cls(limit)

    @property
    def used(self) -> int:
        return int.from_bytes(self.file.read(0, NUMBER_BYTES))

    @used.setter
    def used(self, count: int) -> None:
        self.file.write(0, max(0, count).to_bytes(NUMBER_BYTES))


class Store:
    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.renew()
        _stores.add(self)

    def renew(self) -> None:
        self._file, self._disk_is_full = SharedFile(), False
        weakref.finalize(self, _refund, self.budget, self.budget.file, self._file, os.getpid()).atexit = False

    def get(self, key: bytes) -> Block | None:
        """Return a block that is the caller's own."""
        at, size = self._find(key)
        if not size:
            return None
        if size >= MAPPED_BYTES and len(_maps) < MOST_MAPS:
            mapped, skip = self._file.mapped(at, size)
            _maps.add(mapped)
            return np.frombuffer(mapped, np.uint8, size, skip)
        block = np.empty(size, np.uint8)
        return block if self._file.read_into(at, block) == size else None

    def put(self, key: bytes, pieces: Sequence[Any]) -> None:
        """Keep some buffers as one block, if there is room."""
        length = sum(map(len, pieces))
        budget, size = self.budget, HEAD_BYTES + aligned(length)
        pieces = [(key + length.to_bytes(NUMBER_BYTES)).ljust(HEAD_BYTES, b"\0"), *pieces]
        if self._disk_is_full or budget.used + size > budget.limit:
            return
        with suppress(OSError), budget.file.locked():
            (link_at, known), used = self._find(key), budget.used
            if known or used + size > budget.limit:
                return
            end = aligned(max(self._file.size, HEAD_BYTES))
            budget.used = used + size
            try:
                at = end
                for piece in [b"".join(pieces)] if length < JOINED_BYTES * len(pieces) else pieces:
                    self._file.write(at, piece)
                    at += len(piece)
            except OSError:  # the disk is full, so give the space back and stop trying
                budget.used, self._disk_is_full = used, True
                self._file.truncate(end)
            else:
                self._file.write(link_at, end.to_bytes(NUMBER_BYTES))

    def _find(self, key: bytes) -> tuple[int, int]:
        """Return the place and the size of a key's block, or else the place of its empty link and 0."""
        at, digits, read = 0, int.from_bytes(key), self._file.read
        while (head := read(at, HEAD_BYTES))[:KEY_BYTES] != key:
            link = LINKS_AT + NUMBER_BYTES * (digits & 15)
            if (child := int.from_bytes(head[link : link + NUMBER_BYTES])) <= at:
                return at + link, 0
            at, digits = child, digits >> 4
        return at + HEAD_BYTES, int.from_bytes(head[KEY_BYTES : KEY_BYTES + NUMBER_BYTES])


def aligned(size: int) -> int:
    return -(-size // ENTRY_ALIGNMENT) * ENTRY_ALIGNMENT


def _refund(budget: Budget, ledger: SharedFile, file: SharedFile, maker: int) -> None:
    if os.getpid() == maker and budget.file is ledger:
        with suppress(OSError), ledger.locked():
            budget.used -= file.size


def _default_budget() -> Budget | None:
    return next((each for each in _budgets if each.is_default), None)


def default_room() -> int:
    """Return the bytes that a new cache could take."""
    return default_limit() - (shared.used if (shared := _default_budget()) else 0)


def budgets() -> list[Budget]:
    return list(_budgets)


def start_afresh(*, is_fork: bool) -> None:
    """Give every cache in this process empty files of its own, so that a trial leaves the user's alone."""
    for budget in _budgets:
        budget.held_elsewhere, budget.file = budget.used if is_fork else 0, SharedFile()
    for store in _stores:
        store.renew()
