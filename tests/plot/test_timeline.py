from itertools import accumulate

import pytest

from dlkit import benchmark, plot
from dlkit.timing.result import Timing

MS = 1_000_000


def timing(waits_ms, *, detailed, every=1):
    start = 10**15
    clocks = list(accumulate((wait * MS for wait in waits_ms), initial=start))
    count = len(waits_ms)
    checkpoints = tuple((n, 4 * n, clocks[n]) for n in sorted({*range(1, count, every), count}))
    durations = [wait * MS for wait in waits_ms] if detailed else None
    return Timing(count, 4 * count, 4, start, clocks[1], clocks[-1], durations, checkpoints)


@pytest.mark.parametrize("detailed", [False, True])
def test_the_timeline_shows_samples_waits_and_start_up(detailed):
    figure = plot.timeline(timing([500, 10, 30], detailed=detailed))
    samples, waits = figure.data
    assert samples.y == (0, 4, 8, 12)
    assert samples.x == pytest.approx((0, 0.5, 0.51, 0.54))
    assert waits.y == pytest.approx((500, 10, 30))
    assert figure.layout.shapes[0].x1 == 0.5


def test_waits_between_checkpoints_are_called_means():
    figure = plot.timeline(timing([500, 10, 30], detailed=False, every=2))
    assert figure.data[1].y == pytest.approx((500, 20))
    assert figure.layout.yaxis2.title.text == "Mean wait (ms)"


def test_a_long_run_is_thinned_without_losing_a_stall():
    waits = plot.timeline(timing([1] * 7777 + [900] + [1] * 9999, detailed=True, every=100)).data[1].y
    assert len(waits) == 2000
    assert max(waits) == pytest.approx(900)


def test_a_real_timing_of_one_item_is_drawn():
    assert plot.timeline(benchmark([1])).data[0].y == (0, 1)


def test_anything_but_a_timing_is_refused():
    with pytest.raises(TypeError, match="not a list"):
        plot.timeline([1, 2])
