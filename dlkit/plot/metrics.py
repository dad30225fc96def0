"""What a chart of results can show, and in which words."""

from dataclasses import dataclass

from dlkit.common.words import number


@dataclass(frozen=True)
class Metric:
    column: str
    name: str
    unit: str
    # The column's value times this is in `unit`.
    factor: float = 1

    @property
    def axis_title(self) -> str:
        return f"{self.name} ({self.unit})"

    def format(self, value: float) -> str:
        return f"{number(value * self.factor)} {self.unit}"


METRICS = {
    metric.column: metric
    for metric in (
        Metric("samples_per_s", "Throughput", "samples/s"),
        Metric("epoch_s", "Epoch time", "s"),
        Metric("batch_s", "Time per batch", "ms", 1000),
        Metric("first_batch_s", "Start-up", "s"),
        Metric("wait_fraction", "Waiting for data", "%", 100),
        Metric("wait_p95_s", "95th-percentile wait", "ms", 1000),
        Metric("cpu_cores", "CPU use", "cores"),
        Metric("memory_mb", "Memory", "MiB"),
    )
}


def metric_named(column: str) -> Metric:
    if column not in METRICS:
        raise ValueError(f"Cannot plot metric={column!r}. Choose from {', '.join(METRICS)}.")
    return METRICS[column]
