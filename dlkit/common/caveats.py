"""What to know about a usable result: a code with fields, which becomes words only when it is shown."""

from dataclasses import dataclass, field
from enum import Enum, unique
from typing import Any

from dlkit.common.words import fill

_UNCHECKED = "Not checked for wrong data: "
_OWN_LOADER = "With {method} workers your own DataLoader "


@unique
class Caution(Enum):
    """Each kind of caveat, with its `words.fill` template."""

    WHOLE_EPOCHS = (
        "Too small for a steady state, so timed over {epochs:plural whole epoch} of {samples:plural sample}."
    )
    NO_WINDOW = "Had not settled: max_batches ended the trial in its warm-up; raise it."
    ONE_ROUND = "Had not settled (from one round of batches); use repeats to firm it up."
    UNSETTLED = "Had not settled (uncertain by {error:.0%}); use repeats to firm it up."
    BUSY_MACHINE = "Busy machine: other programs used {cores:.1f} cores meanwhile."
    DRIFT = (
        "Drift: the first setting ran {change:number} times as fast at the end, as "
        "{faster:?a cache warmed or the machine sped up|the machine slowed}. Sweep again to confirm."
    )
    MEASURED_AGAIN = "This row was measured again at the end."
    FAILED_ON_WRONG_DATA = "The trial failed on such a sample."

    WORKERS_COPY_MAP = (
        _OWN_LOADER + "would copy the whole memory map into each worker; open it on first use instead."
    )
    WORKERS_LACK_FILE = (
        _OWN_LOADER
        + "will fail, as it cannot send an open file to its workers; open it on first use instead."
    )
    WORKERS_LACK_CODE = (
        _OWN_LOADER + "will fail, as its workers cannot import `{name}`; "
        "define that at the top level of a .py file and import it."
    )

    CHECK_SKIPPED = _UNCHECKED + "{why.cause:lower}."
    CHECK_FAILED = (
        _UNCHECKED + "reading a few samples {workers:?in|without} workers {timed_out:?took too long|failed}."
    )
    NOTHING_READ = _UNCHECKED + "no sample could be read without workers."
    RANDOM_SAMPLES = _UNCHECKED + "a sample differs from one read to the next even without workers."
    RANDOM_FIELD = (
        _UNCHECKED + "sample{field} differs from one read to the next, though the other fields agree."
    )
    RANDOM_STREAM = _UNCHECKED + "no field both varies and repeats from pass to pass."
    VARIES_BY_WORKER = _UNCHECKED + "a sample depends on which worker reads it."

    LEFT_OUT = "Left out {what}. {why}"

    def __call__(self, **fields: Any) -> "Caveat":
        return Caveat(self, fields)


@dataclass(frozen=True)
class Caveat:
    """One caveat. Make it by calling its code, as in `Caution.UNSETTLED(error=0.08)`."""

    code: Caution
    fields: dict[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        return fill(self.code.value, self.fields)
