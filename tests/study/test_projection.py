"""A real sweep's epoch, where its first second would mislead. A busy machine can only lengthen these."""

import random
import time

import pytest
from torch.utils.data import IterableDataset

from tests import zoo
from tests.routes import one_row


class SizedStream(IterableDataset):
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __iter__(self):
        return iter(range(self.length))


def slower_with_index(index):
    time.sleep(0.0005 + index * 3e-6)
    return index


def test_samples_that_cost_more_later_are_in_the_epoch():
    row = one_row(zoo.Made(slower_with_index, 4000), batch_size=16, num_workers=0)
    assert row.epoch_s > 0.85 * 26
    assert "one part of the epoch" in row.note


@pytest.mark.parametrize(
    ("step", "last_step_s"), [(0.1, 0.1), (lambda batch: time.sleep(len(batch) / 100), 0.01)]
)
@pytest.mark.parametrize("make", [zoo.Made, SizedStream])
def test_a_short_last_batch_costs_only_its_share(make, step, last_step_s):
    row = one_row(make(length=101), batch_size=10, num_workers=0, step=step, max_batches=6)
    assert row.samples < 100
    after_start_s = row.epoch_s - row.first_batch_s  # a busy machine delays the start
    assert after_start_s == pytest.approx(100 / row.samples_per_s + last_step_s, abs=0.04)


class SlowDraw:
    def __len__(self):
        return 800

    def __iter__(self):
        time.sleep(2)
        yield from range(800)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.slow
def test_a_samplers_draw_is_paid_in_every_epoch(workers):
    options = {"num_workers": workers, "persistent_workers": True, "sampler": SlowDraw()}
    row = one_row(zoo.Made(wait=0.002), batch_size=8, **options)
    assert row.epoch_s > 1.9 + 800 / row.samples_per_s


class Buffered(IterableDataset):
    def __len__(self):
        return 2000

    def __iter__(self):
        buffer = []
        for index in range(2000):
            time.sleep(0.001)
            buffer.append(index)
            if len(buffer) > 600:
                yield buffer.pop(random.randrange(600))
        yield from buffer


@pytest.mark.slow
def test_a_shuffle_buffers_fill_is_not_counted_twice():
    row = one_row(Buffered(), batch_size=10, num_workers=0)
    assert row.epoch_s < 2000 / row.samples_per_s + row.first_batch_s / 2


@pytest.mark.slow
def test_a_stream_that_is_slow_to_open_is_read_until_it_pauses_again():
    def pausing(index):
        time.sleep(0.001 if index % 1200 else 1)
        return index

    row = one_row(zoo.Stream(pausing), batch_size=10, num_workers=0)
    assert row.samples_per_s < 1.1 * 1200 / 2.2
    assert "stalls for" in row.note
