import time
from unittest import mock

import pytest

from dlkit import benchmark, plot, raw_benchmark

MS = 1_000_000


def timing(waits_ms, *, detailed):
    now = [10**15]

    def items():
        for wait in waits_ms:
            now[0] += wait * MS
            yield wait

    def clock():
        return now[0]

    with mock.patch.object(time, "perf_counter_ns", clock):
        return raw_benchmark(items(), batch_size=4, detailed_stats=detailed)


@pytest.mark.parametrize("detailed", [False, True])
def test_the_timeline_shows_samples_waits_and_start_up(detailed):
    figure = plot.timeline(timing([500, 10, 30], detailed=detailed))
    samples, waits = figure.data
    assert samples.y == (0, 4, 8, 12)
    assert samples.x == pytest.approx((0, 0.5, 0.51, 0.54))
    assert waits.y == pytest.approx((500, 10, 30))
    assert figure.layout.shapes[0].x1 == 0.5


def test_waits_between_checkpoints_are_called_means():
    figure = plot.timeline(timing([500] + [10, 30] * 300, detailed=False))
    assert figure.data[1].y == pytest.approx((500, *[20] * 300))
    assert figure.layout.yaxis2.title.text == "Mean wait (ms)"


def test_a_long_run_is_thinned_without_losing_a_stall():
    waits = plot.timeline(timing([1] * 7777 + [900] + [1] * 9999, detailed=True)).data[1].y
    assert len(waits) == 2000
    assert max(waits) == pytest.approx(900)


def test_a_real_timing_of_one_item_is_drawn():
    assert plot.timeline(benchmark([1])).data[0].y == (0, 1)


def test_anything_but_a_timing_is_refused():
    with pytest.raises(TypeError, match="not a list"):
        plot.timeline([1, 2])
