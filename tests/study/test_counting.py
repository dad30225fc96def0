"""It is easy to count or time wrongly."""

import math
from types import MappingProxyType

import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, SequentialSampler, get_worker_info

from tests import zoo
from tests.routes import both_kinds_of_worker, one_row, sweep


def test_ten_samples_are_ten_an_epoch():
    results = sweep(zoo.Made(length=10), batch_size=[8, 128], num_workers=[0, 1], max_batches=7)
    assert list(results.samples) == [30, 30, 70, 70]
    assert list(results.batches) == [6, 6, 7, 7]
    assert results.note.str.contains("whole epochs of 10 samples").all()


def test_drop_last_skips_a_batch_larger_than_the_data():
    results = sweep(zoo.Made(length=10), batch_size=[8, 128], drop_last=True, max_batches=3)
    assert list(results.status) == ["ok", "skipped"]
    assert results.samples[0] == 24


COLLATE = {
    "led by names": lambda items: {"file": "a-long-name.jpg", "x": torch.stack(items)},
    "dataclass": lambda items: zoo.Packed(torch.stack(items)),
    "concatenated": lambda items: torch.zeros(7 * len(items), 2),
    "time-major": lambda items: torch.zeros(50, len(items)),
}


@pytest.mark.parametrize("data", [zoo.Made(length=10), zoo.Stream(length=10)], ids=["indexed", "stream"])
@pytest.mark.parametrize("shape", COLLATE)
def test_samples_are_counted_whatever_the_batch_looks_like(data, shape):
    row = one_row(data, batch_size=4, num_workers=1, collate_fn=COLLATE[shape], max_batches=4)
    assert (row.samples, row.batches) == (10, 3)


@both_kinds_of_worker
def test_a_streams_step_gets_the_plain_batch_and_workers_see_the_users_dataset(route):
    def step(batch):
        assert isinstance(batch, zoo.Packed)

    def collate(items):
        assert type(get_worker_info().dataset) is zoo.Stream
        return zoo.Packed(torch.zeros(50, len(items)))

    row = one_row(
        zoo.Stream(length=10),
        route,
        batch_size=4,
        num_workers=1,
        collate_fn=collate,
        step=step,
        max_batches=4,
    )
    assert (row.status, row.samples) == ("ok", 10)


def test_a_read_only_mapping_is_counted():
    row = one_row(zoo.Made(length=10), batch_size=4, collate_fn=lambda _: MappingProxyType({}), max_batches=3)
    assert row.samples == 10


def test_items_that_are_batches_are_counted_by_their_indices_or_by_count():
    rows = torch.zeros(10, 3)
    sampler = BatchSampler(SequentialSampler(rows), 4, drop_last=False)
    assert (
        one_row(DataLoader(rows, sampler=sampler, batch_size=None), num_workers=0, max_batches=3).samples
        == 10
    )
    ready = [torch.zeros(5), torch.zeros(2)]
    assert one_row(ready, batch_size=None, count=len, max_batches=2).samples == 7
    assert one_row(ready, batch_size=None, count=6, max_batches=2).samples == 12


def test_the_batched_fetch_is_the_one_timed():
    row = one_row(zoo.Batched(), batch_size=100, num_workers=0)
    assert 1000 < row.samples_per_s <= 10_000  # one by one it would be under 100


@pytest.mark.parametrize(
    ("data", "has_epoch"),
    [(zoo.Stream(length=40), True), (zoo.Stream(), False), (zoo.Once(40), False)],
    ids=["finite", "endless", "once"],
)
def test_a_stream_with_no_length_is_measured(data, has_epoch):
    row = one_row(data, batch_size=4, num_workers=0)
    assert row.status == "ok"
    assert 0 < row.samples_per_s < math.inf
    assert math.isnan(row.epoch_s) != has_epoch


@both_kinds_of_worker
def test_a_slow_worker_start_is_in_the_epoch_but_not_in_the_throughput(route):
    data = zoo.Made(length=32, wait=0.001)
    row = one_row(data, route, batch_size=8, num_workers=1, worker_init_fn=zoo.slow_start, max_batches=8)
    assert row.first_batch_s > 0.5
    assert row.epoch_s > 0.5
    assert row.epoch_s - 32 / row.samples_per_s >= 0.5


def test_persistent_workers_pay_for_their_start_once():
    data = zoo.Made(length=32, wait=0.001)
    row = one_row(data, batch_size=8, num_workers=2, worker_init_fn=zoo.slow_start, persistent_workers=True)
    assert row.epoch_s < 0.5 < row.first_batch_s


def test_a_warming_cache_is_flagged_and_not_credited_to_later_settings(tmp_path):
    results = sweep(zoo.ColdCache(tmp_path), batch_size=[4, 5], num_workers=0, max_batches=16)
    assert results.note.str.contains("Drift").all()
    assert "measured again" in results.note[0]
    assert results.samples_per_s.min() > 50  # the most that cold reads allow


def test_trials_that_max_batches_ends_within_a_moment_are_not_taken_for_drift(tmp_path):
    results = sweep(zoo.ColdCache(tmp_path, 10**5), batch_size=[1, 2], num_workers=0, max_batches=3)
    assert set(results.status) == {"ok"}
    assert not results.note.str.contains("Drift").any()
