"""It runs, but the data is wrong: fast must not win. A false alarm is as bad as a miss."""

import itertools
import multiprocessing
import os
import random
import sys
import time

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import IterableDataset, get_worker_info

import dlkit
from tests import zoo
from tests.routes import both_kinds_of_worker, both_routes, needs_fork, one_row, sweep

QUICK = {"batch_size": 4, "max_batches": 6}


class Yielding(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        info = get_worker_info() if self.items.__code__.co_argcount else None
        return iter(
            self.items(*((info.id, info.num_workers) if info else (0, 1))[: self.items.__code__.co_argcount])
        )


def buffered_shuffle(items, size=200):
    buffer = []
    for item in items:
        buffer.append(item)
        if len(buffer) > size:
            yield buffer.pop(random.randrange(size))


def worker_id():
    return get_worker_info().id if get_worker_info() else 0


@both_kinds_of_worker
def test_a_stream_that_each_worker_repeats_is_wrong_from_two_workers_up(route):
    results = sweep(zoo.Stream(length=200, sharded=False), route, num_workers=[1, 2], **QUICK)
    assert list(results.status) == ["ok", "wrong_data"]
    assert "400 samples where zero workers deliver 200" in results.note[1]
    assert "get_worker_info" in results.note[1]
    assert results.samples_per_s.notna().all()
    assert dlkit.summarize(results).num_workers[0] == 1


@both_kinds_of_worker
def test_a_sharded_stream_is_ok(route):
    assert one_row(zoo.Stream(length=201), route, num_workers=2, **QUICK).status == "ok"


REPEATING = {
    "endless": zoo.Stream(sharded=False),
    "slow": zoo.Stream(sharded=False, wait=0.05),
    "augmented": zoo.Stream(zoo.augmented, sharded=False),
    "only its labels fixed": zoo.Stream(
        lambda i: (torch.rand(2), random.Random(i).randrange(5)), sharded=False
    ),
    "shuffled": Yielding(lambda: buffered_shuffle(itertools.count())),
    "all noise, and finite": zoo.Stream(lambda i: torch.rand(2), length=100, sharded=False),
    "loses half": Yielding(lambda w, n: range(400)[w :: (4 if n > 1 else 1)]),
}
HONEST_STREAMS = {
    "endless": zoo.Stream(),
    "constant": zoo.Stream(lambda i: torch.zeros(3), sharded=False),
    "endless noise": zoo.Stream(lambda i: torch.rand(3), sharded=False),
    "few distinct samples": zoo.Stream(lambda i: i % 3, length=300),
    "each sample twice": zoo.Stream(lambda i: i // 2),
    "halves that are alike": Yielding(
        lambda w, n: (i % 50 for i in range(w * 1000 // n, (w + 1) * 1000 // n))
    ),
    "shuffled": Yielding(lambda w, n: buffered_shuffle(itertools.count(w, n))),
    "drawn with replacement": Yielding(lambda: (random.randrange(3000) for _ in itertools.count())),
    "numbered within each worker": Yielding(lambda w, n: ((i, torch.rand(2)) for i in itertools.count())),
    "drops a remainder": Yielding(lambda w, n: range(w * (101 // n), (w + 1) * (101 // n))),
}
HONEST_SAMPLES = {
    "augmented": zoo.Made(zoo.augmented),
    "own generator": zoo.OwnGenerator(),
    "rarely augmented": zoo.OwnGenerator(chance=0.02),
    "stamped by its reader": zoo.Made(lambda i: (i, os.getpid(), worker_id(), time.time())),
    "seeded by its worker": zoo.Made(lambda i: np.random.default_rng([i, os.getpid()]).random(3)),
    "not a number": zoo.Made(lambda i: torch.tensor([i, float("nan")], dtype=torch.bfloat16)),
    "nested": zoo.Made(lambda i: {"name": f"{i}.jpg", "ids": list(range(40)), "box": {"x": [i, 1.5]}}),
}


@needs_fork
@pytest.mark.parametrize("name", REPEATING)
def test_other_streams_that_repeat_or_lose_samples_are_caught(name):
    assert one_row(REPEATING[name], num_workers=2, batch_size=1, max_batches=2).status == "wrong_data"


@needs_fork
def test_sharding_that_is_right_for_two_workers_only_is_wrong_for_more():
    data = Yielding(lambda w, n: range(400)[w % 2 :: min(n, 2)])
    assert list(sweep(data, num_workers=[2, 3, 4], **QUICK).status) == ["ok", "wrong_data", "wrong_data"]


@pytest.mark.parametrize(
    "data",
    [pytest.param(data, id=f"stream {name}") for name, data in HONEST_STREAMS.items()]
    + [pytest.param(data, id=name) for name, data in HONEST_SAMPLES.items()],
)
def test_honest_data_raises_no_alarm(data):
    row = one_row(data, num_workers=2, **QUICK)
    assert row.status == "ok", row.note


def test_objects_without_a_default_collation_are_checked():
    data = zoo.Made(lambda i: (Image.new("L", (2, 2), i % 256), zoo.Packed(torch.tensor(i))))
    row = one_row(data, num_workers=2, collate_fn=len, **QUICK)
    assert row.status == "ok"
    assert "Not checked" not in row.note


@both_routes
@pytest.mark.parametrize("buffering", [0, -1])
def test_forked_workers_racing_on_one_file_are_wrong(route, buffering, tmp_path):
    data = zoo.OpenFile(tmp_path / "rows", buffering=buffering)
    with data.file:
        results = sweep(data, route, num_workers=[1, 2], **QUICK)
        assert data.file.tell() == 0
    assert list(results.status) == ["ok", "wrong_data"]
    assert "Open files on first use in each worker" in results.note[1]


@pytest.mark.parametrize(
    "method", [m for m in ("spawn", "forkserver") if m in multiprocessing.get_all_start_methods()]
)
@pytest.mark.slow
def test_an_open_file_is_reopened_for_workers_that_are_not_forks_with_a_warning(method, tmp_path):
    data = zoo.OpenFile(tmp_path / "rows")
    with data.file:
        row = one_row(data, num_workers=2, multiprocessing_context=method, **QUICK)
    assert row.status == "ok"
    assert "will fail, as it cannot send an open file" in row.note


@needs_fork
def test_a_race_that_makes_the_dataset_raise_is_still_named_as_the_cause(tmp_path):
    inner = zoo.OpenFile(tmp_path / "rows", buffering=0)

    def checked(index):
        inner.file.seek(index * inner.ROW)
        time.sleep(0.001)
        assert int.from_bytes(inner.file.read(4), sys.byteorder) == index * inner.ROW // 4
        return index

    with inner.file:
        route = {"isolation": "fork", "multiprocessing_context": "fork"}
        row = one_row(zoo.Made(checked, length=len(inner)), route, num_workers=2, batch_size=8)
    assert row.status == "wrong_data"
    assert "one file position" in row.note


@needs_fork
def test_a_shared_file_behind_a_lock_is_ok(tmp_path):
    inner, lock = zoo.OpenFile(tmp_path / "rows", buffering=0), multiprocessing.get_context("fork").Lock()

    def read(index):
        with lock:
            return inner[index]

    with inner.file:
        route = {"isolation": "fork", "multiprocessing_context": "fork"}
        assert one_row(zoo.Made(read, length=len(inner)), route, num_workers=2, **QUICK).status == "ok"


def test_samples_that_only_workers_get_wrong_are_wrong_with_one_worker_too():
    data = zoo.Made(lambda index: 0 if get_worker_info() else index)
    assert list(sweep(data, num_workers=[0, 1], **QUICK).status) == ["ok", "wrong_data"]


def test_data_that_cannot_be_checked_says_so():
    row = one_row(zoo.Made(lambda index: np.random.default_rng().random(2)), num_workers=2, **QUICK)
    assert row.status == "ok"
    assert "Not checked for wrong data" in row.note
