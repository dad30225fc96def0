"""The result of timing an iterable."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from dlkit.common.cards import Card, CardTable, ShownAsCard
from dlkit.common.words import duration, number

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, repr=False)
class Timing(ShownAsCard):
    """One pass over an iterable. Times are `time.perf_counter_ns` readings."""

    num_iter: int
    num_examples: int
    batch_size: int | Callable[[Any], int] | None
    start_time: int
    first_batch_time: int
    end_time: int
    durations_ns: list[int] | None
    # A few hundred evenly spaced (batches so far, examples so far, time), the first and last included.
    checkpoints: tuple[tuple[int, int, int], ...]

    @property
    def stats(self) -> "pd.DataFrame":
        """Seconds, examples and examples a second: in all, for the first batch, and for the rest."""
        import pandas as pd

        columns = ["duration", "num_examples", "avg"]
        return pd.DataFrame.from_dict(self._parts(), orient="index", columns=columns)

    def _parts(self) -> dict[str, tuple[float, int, float]]:
        first = self.checkpoints[0][1]
        spans = {
            "first+lasts": (self.end_time - self.start_time, self.num_examples),
            "first": (self.first_batch_time - self.start_time, first),
            "lasts": (self.end_time - self.first_batch_time, self.num_examples - first),
        }
        return {
            name: (ns / 1e9, examples, examples / ns * 1e9 if ns else float("nan"))
            for name, (ns, examples) in spans.items()
        }

    def _repr_card_(self) -> Card:
        rows = [
            (name, duration(seconds), f"{examples:,}", number(rate) if seconds else "-")
            for name, (seconds, examples, rate) in self._parts().items()
        ]
        return Card(table=CardTable([""], ["duration", "examples", "examples/s"], rows))
