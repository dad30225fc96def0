"""Whatever a trial does, the memory, files and locks that the user's objects share stay as they were."""

import gc
import multiprocessing
import time
import weakref

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, StackDataset

import dlkit
from dlkit.process import sharing
from tests import zoo
from tests.routes import both_routes, every_route, needs_fork, one_row, sweep

FORKS = {"isolation": "fork", "multiprocessing_context": "fork"}


class Halving(zoo.Made):
    def __init__(self, rows):
        self.rows, self.length = rows, 64

    def __getitem__(self, index):
        self.rows[index] /= 2
        return index


def mapped(path):
    rows = np.memmap(path, "float32", "w+", shape=(64, 4))
    rows[:] = 1
    return rows


SHARED = {
    "a memory map": mapped,
    "a tensor over a memory map": lambda path: torch.from_numpy(mapped(path)),
    "a shared tensor": lambda path: torch.ones(64, 4).share_memory_(),
    "a shared array": lambda path: np.frombuffer(multiprocessing.RawArray("f", [1.0] * 64), "float32"),
}


@every_route
def test_a_dataset_that_edits_shared_memory_edits_a_copy(route, tmp_path):
    rows = {kind: make(tmp_path / f"{kind}.bin") for kind, make in SHARED.items()}
    data = StackDataset(*map(Halving, rows.values()))
    assert set(sweep(data, route, batch_size=8, num_workers=[0, 1], max_batches=4).status) == {"ok"}
    assert [kind for kind, each in rows.items() if not (each == 1).all()] == []


@needs_fork
def test_shared_memory_that_is_too_large_to_copy_for_nothing_is_copied_once_it_is_written(monkeypatch):
    monkeypatch.setattr(sharing, "COPIED_BYTES", 0)
    rows = torch.ones(64, 4).share_memory_()
    assert set(sweep(Halving(rows), FORKS, batch_size=8, num_workers=[0, 1], max_batches=4).status) == {"ok"}
    assert (rows == 1).all()


class Lazy(zoo.Made):
    def __init__(self, path):
        self.path, self.length = path, 8

    def __getitem__(self, index):
        return torch.from_numpy(np.memmap(self.path, "float32", shape=(8, 8, 4))[index])


@pytest.mark.parametrize("isolation", ["auto", "none"])
def test_a_step_that_works_in_place_never_gets_a_view_of_the_source(isolation, tmp_path):
    rows, loader = mapped(tmp_path / "rows"), DataLoader(Lazy(tmp_path / "rows"), batch_size=None)
    options = {"num_workers": 0, "max_batches": 8, "isolation": isolation}
    assert one_row(loader, step=lambda batch: batch.div_(255), **options).status == "ok"
    assert (rows == 1).all()


@both_routes
@pytest.mark.slow
def test_workers_still_see_what_the_trials_loop_writes_to_shared_memory(route):
    flag = torch.zeros(()).share_memory_()

    def read(index):
        while 8 < index < 20 and not flag:
            time.sleep(0.01)
        return index

    options = {"batch_size": 1, "num_workers": 1, "max_batches": 20, "stall_s": 5}
    assert one_row(zoo.Made(read), route, step=lambda batch: flag.fill_(1), **options).status == "ok"
    assert not flag


def locked(lock):
    def read(index):
        with lock:
            time.sleep(0.02)
        return index

    return zoo.Made(read)


@needs_fork
@pytest.mark.parametrize("isolation", ["fork", "none"])
@pytest.mark.parametrize("permits", [1, 3])
def test_workers_that_are_ended_take_no_permit_with_them(permits, isolation):
    context = multiprocessing.get_context("fork")
    lock = context.Semaphore(permits) if permits > 1 else context.Lock()
    options = {"num_workers": 3, "batch_size": 4, "max_batches": 3, "repeats": 2, "stall_s": 20}
    assert list(sweep(locked(lock), FORKS, **options, isolation=isolation).status) == ["ok", "ok"]
    assert [lock.acquire(block=False) for _ in range(permits + 1)] == [True] * permits + [False]


@needs_fork
def test_a_lock_that_the_user_holds_stays_held_and_does_not_stop_a_trial():
    with (lock := multiprocessing.get_context("fork").Lock()):
        assert one_row(locked(lock), FORKS, num_workers=1, batch_size=1, max_batches=3).status == "ok"
        assert not lock.acquire(block=False)


def watched(loader):
    with dlkit.watch() as run:
        list(loader)
    return run


@pytest.mark.checks("edits_its_data")
@pytest.mark.parametrize(
    "call",
    [
        lambda loader: sweep(loader, num_workers=0),
        lambda loader: dlkit.tune(loader, num_workers=0, progress=False),
        lambda loader: dlkit.diagnose(loader, progress=False),
        lambda loader: dlkit.compare({"a": loader, "b": loader}, budget_s=1),
        dlkit.benchmark,
        watched,
    ],
    ids=["sweep", "tune", "diagnose", "compare", "benchmark", "watch"],
)
def test_a_loader_that_the_user_drops_ends_at_once_and_its_data_goes_with_the_answer(call):
    """torch takes 5 s for each persistent worker to end a loader that is left to the garbage collector."""
    loader = DataLoader(torch.arange(64), 8)
    gc.disable()
    try:
        answer, left, data = call(loader), weakref.ref(loader), weakref.ref(loader.dataset)
        del loader
        assert left() is None, answer
        del answer
        assert data() is None
    finally:
        gc.enable()


class Closing(DataLoader):
    def __del__(self):
        self.dataset.file.close()


def test_a_loaders_finalizer_runs_for_no_copy_and_not_while_a_copy_needs_it(tmp_path):
    loader = Closing(data := zoo.OpenFile(tmp_path / "rows"), 8)
    with dlkit.watch() as run:
        next(iter(loader))
    assert dlkit.benchmark(loader).num_examples == len(data)
    assert set(sweep(run, num_workers=[0, 1], max_batches=4).status) == {"ok"}
    advice = dlkit.tune(loader, num_workers=0, max_batches=4, progress=False)
    advice.loader()
    loader = advice.loader()
    gc.collect()
    assert isinstance(loader, Closing)
    assert len(list(loader)) == 64
    data.file.close()
