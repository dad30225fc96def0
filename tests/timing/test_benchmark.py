import itertools
import math
import time
import tracemalloc

import pytest
import torch
from torch.utils.data import DataLoader

import dlkit
from tests import zoo


@pytest.fixture
def ticking(monkeypatch):
    """Make iterables whose items each take so many seconds of a fake clock."""
    now = [0]
    monkeypatch.setattr(time, "perf_counter_ns", lambda: now[0])

    def items(seconds):
        for each in seconds:
            now[0] += int(each * 1e9)
            yield each
        now[0] += 10**12  # teardown

    return items


def test_the_first_batch_is_apart_and_teardown_is_in_no_figure(ticking):
    stats = dlkit.benchmark(ticking([4, 1, 1]), batch_size=8).stats
    assert list(stats.index) == ["first+lasts", "first", "lasts"]
    assert stats.to_dict("list") == {"duration": [6, 4, 2], "num_examples": [24, 8, 16], "avg": [4, 2, 8]}


def test_details_hold_every_batchs_time(ticking):
    timing = dlkit.raw_benchmark(ticking([4, 1, 2]), detailed_stats=True)
    assert timing.durations_ns == [4e9, 1e9, 2e9]
    assert (timing.start_time, timing.first_batch_time, timing.end_time) == (0, 4e9, 7e9)
    assert dlkit.raw_benchmark([1]).durations_ns is None


def test_a_budget_ends_an_endless_iterable(ticking):
    assert dlkit.benchmark(ticking(itertools.repeat(1)), budget_s=2.5).num_iter == 3


@pytest.mark.parametrize(
    "loader",
    [
        DataLoader(range(10), batch_size=4),
        DataLoader(range(10), batch_size=4, num_workers=1, persistent_workers=True),
        DataLoader(zoo.Stream(length=10), batch_size=4, num_workers=1),
        DataLoader(range(10), batch_sampler=[[0, 1, 2, 3], [4], [5, 6, 7, 8, 9]]),
        dlkit.TensorDataLoader({"x": torch.zeros(10, 7)}, 4),
        dlkit.LightDataLoader(range(10), 4),
    ],
)
def test_ten_samples_in_batches_of_four_are_four_and_six(loader):
    assert list(dlkit.benchmark(loader).stats.num_examples) == [10, 4, 6]


def test_items_count_as_one_or_as_a_function_says():
    assert dlkit.benchmark(["abc", "de"]).num_examples == 2
    assert dlkit.benchmark(["abc", "de"], batch_size=len).num_examples == 5


def test_a_dataset_that_never_raises_index_error_ends_at_its_length():
    assert dlkit.benchmark(zoo.Made(length=7)).num_iter == 7


def test_nothing_is_fetched_beyond_num_iter():
    items = itertools.count()
    assert dlkit.benchmark(items, num_iter=5).num_iter == 5
    assert next(items) == 5


def test_a_short_iterable_warns_and_an_empty_one_is_refused():
    with pytest.warns(UserWarning, match="after 2 items, short of num_iter=5"):
        dlkit.benchmark([1, 2], num_iter=5)
    with pytest.raises(ValueError, match="empty"):
        dlkit.benchmark(iter([]))


@pytest.mark.parametrize("bad", [{"num_iter": 0}, {"num_iter": 1.5}, {"batch_size": -1}, {"budget_s": "1"}])
def test_a_bad_argument_is_named(bad):
    with pytest.raises((TypeError, ValueError), match=next(iter(bad))):
        dlkit.benchmark([1], **bad)


def test_an_interrupt_keeps_what_was_timed():
    def items():
        yield from range(3)
        raise KeyboardInterrupt

    assert dlkit.benchmark(items()).num_iter == 3


def test_memory_does_not_grow_with_the_count():
    dlkit.benchmark(range(9))
    tracemalloc.start()
    timing = dlkit.benchmark(range(200_000))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 400_000
    counts = [batches for batches, _, _ in timing.checkpoints]
    assert (counts[0], counts[-1]) == (1, 200_000)
    assert len({b - a for a, b in itertools.pairwise(counts[:-1])}) == 1


def test_a_single_batch_displays_without_a_made_up_rate(ticking):
    timing = dlkit.benchmark(ticking([0.25]))
    assert math.isnan(timing.stats.avg["lasts"])
    assert "250 ms" in repr(timing)
    assert "<td>250 ms</td>" in timing._repr_html_()
    assert "nan" not in repr(timing)
