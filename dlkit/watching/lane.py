"""Sharing one thread's time out among its loaders, as waits and steps.

A wait is the time inside a loader. A step is the time from a batch's arrival until its loader is asked
again, less what other loaders claimed meanwhile: their waits, and their steps while they alone were in use.
So validation is taken out of the training step that it interrupts, and zipped loaders share one step.
"""

import threading
from array import array
from collections.abc import Sequence
from typing import Any

from dlkit.timing.trace import SECOND
from dlkit.watching.record import CHUNK, ROW_FIELDS, Record, as_list, pack_row
from dlkit.watching.stalls import LEAST_NS, Stall

# In place of a batch's samples: an epoch began, ran out or raised, or its workers were stopped. Or the loop
# left it: at some time since its last batch, or just now.
BEGAN, ENDED, CALL_FAILED, STOPPED, LOOP_LEFT, BROKE_OFF = -1, -2, -3, -4, -5, -6
DECAY = 0.99  # of the longest recent step, at each batch
LAST_PLACE = (CHUNK - 1) * ROW_FIELDS
PEEK_JUDGED = 8  # batches of a later epoch, which show what a step takes
FETCH_AHEAD_SHARE = 0.1  # a first step below this share of the usual one shows that the loop fetches ahead


class Pass:
    """One epoch of one loader."""

    __slots__ = (
        "alone",
        "at",
        "batches",
        "drawn",
        "ended",
        "epoch",
        "first_keys",
        "first_ns",
        "keys",
        "left",
        "mark",
        "record",
        "rows",
        "start_ns",
    )

    def __init__(self, record: Record) -> None:
        self.record, self.epoch = record, 0  # it gets its number with its first batch
        record.shared |= record.thread != threading.get_ident()
        self.batches = self.start_ns = self.first_ns = 0
        self.rows, self.at = array("q", [0]), 0  # where the latest batch's step is kept
        self.mark = 0  # the lane's unclaimed time at that batch's arrival
        self.alone = False  # no other loader came between its last two batches
        self.ended = self.left = False
        self.keys: Any = None  # of its latest batch
        self.first_keys: Any = None
        self.drawn: Sequence[Any] = ()  # the keys of the batches that are on their way

    def unfinished_wait(self, time: int, wait: int, keys: Any) -> Stall:
        """Describe a wait for this epoch's next batch that has given none."""
        epoch = self.epoch if self.batches else self.record.epochs
        cause = "data" if self.batches or self.record.workers == 0 else "restart"
        keys = next(iter(list(self.drawn)), None) if keys is None else keys
        return Stall(
            epoch,
            self.batches,
            (wait + self.start_ns) / SECOND,
            cause,
            as_list(keys),
            time / SECOND,
            ended=False,
        )

    def follow(self, samples: int, time: int, wait: int, gap: int) -> bool:
        """Add an ordinary batch that directly follows the latest one, or say that it needs `Lane.account`."""
        record, rows = self.record, self.rows
        if samples < 0 or wait > LEAST_NS or record.shared or rows is not record.live or self.at > LAST_PLACE:
            return False
        rows[self.at] = gap
        rows.frombytes(pack_row(self.epoch, self.batches, time, samples, wait, 0))
        self.at += ROW_FIELDS
        self.batches += 1
        usual = DECAY * record.usual_ns
        record.usual_ns = gap if gap > usual else usual
        return True


class Lane:
    """The accounts of one thread."""

    def __init__(self) -> None:
        self._unclaimed = 0
        self._last: Pass | None = None  # whose batch arrived last
        self._stopping: dict[Record, int] = {}  # the time that each loader's last epoch took to end

    def account(
        self, own: Pass, samples: int, keys: Any, time: int, wait: int, gap: int, host: int, cpu: int | None
    ) -> None:
        """Account for a call into a loader that took `wait`, and for the `gap` since the call before it.

        `host` and `cpu` are that gap on the thread's own clock, and in CPU time if that was read.
        """
        last, record = self._last, own.record
        self._unclaimed += gap
        if samples == STOPPED:
            self._stopping[record] = wait
            return
        if cpu is not None and own.batches > 1 and gap < 3 * record.usual_ns:
            for each in (record,) if last is own or last is None else (record, last.record):
                each.step_ns += gap
                each.host_ns += host
                each.cpu_ns += cpu
        if samples == BROKE_OFF and last is own and not own.ended:
            own.rows[own.at] += self._unclaimed - own.mark
            self._unclaimed, self._last = own.mark, None
            record.broke_off, record.last_keys = True, keys
        elif last is not None and (last is not own or samples <= LOOP_LEFT):
            self._settle(last, claims=last.alone or last.record is record)
        if samples <= LOOP_LEFT:
            own.left = True
            return
        if own.batches and not own.ended:
            own.rows[own.at] += self._unclaimed - own.mark
            step = own.rows[own.at]
            own.alone = last is own
            if last is own:
                self._unclaimed = own.mark
            elif last is not None:
                record.interleaved += 1
            if own.batches == 1:
                own.first_ns = step
            if own.batches > 1 or own.epoch:  # the very first step may compile
                record.usual_ns = max(step, DECAY * record.usual_ns)

        # Time after a look at one batch, before training began, is no step.
        if own.batches == PEEK_JUDGED and own.epoch and record.peek:
            (rows, at), record.peek = record.peek, None
            rows[at] = min(rows[at], int(record.usual_ns))

        if samples >= 0:
            if not own.batches:
                with record.lock:
                    own.epoch, record.epochs = record.epochs, record.epochs + 1
                own.first_keys = as_list(keys)
            own.rows, own.at = record.add(
                (own.epoch, own.batches, time, samples, wait + own.start_ns, 0), keys
            )
            own.batches += 1
            own.start_ns, own.mark, self._last = 0, self._unclaimed, own
            own.ended = own.left = False  # a loop may catch a loader's error and go on
            record.broke_off = False
            if own.batches == 2:  # so this is no mere look at a batch
                record.note_order(own.first_keys)
        elif samples == CALL_FAILED:
            record.add_failed(own.unfinished_wait(time, wait, keys))
            own.ended, own.start_ns, self._last = True, 0, None
        elif samples == BEGAN:
            own.start_ns = wait + self._stopping.pop(record, 0)
        elif not own.ended:
            # A loop that fetches ahead takes its last step after the loader has run out.
            own.ended, own.mark, self._stopping[record] = True, self._unclaimed, wait
            self._last = own if own.batches and own.first_ns < FETCH_AHEAD_SHARE * record.usual_ns else None

    def _settle(self, own: Pass, *, claims: bool) -> None:
        """Give a step to a batch whose loader may not be asked again. It is no longer than is usual."""
        step, usual = self._unclaimed - own.mark, own.record.usual_ns
        step = int(usual) if usual and step > 2 * usual else step
        own.rows[own.at] += step
        if own.batches == 1 and not own.epoch:
            own.record.peek = own.rows, own.at
        self._last = None
        if claims:
            self._unclaimed -= step
        else:
            own.mark += step
