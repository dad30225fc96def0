"""A trial fails: one row says why, and the sweep goes on."""

import ctypes
import os
import signal
import sys
import threading
from functools import partial

import psutil
import pytest
import torch

import dlkit
from dlkit.process import machine
from tests import zoo
from tests.routes import both_kinds_of_worker, both_routes, every_route, one_row, sweep

pytestmark = pytest.mark.usefixtures("leaves_nothing")
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX")


def killing(name):
    return zoo.Made(partial(zoo.in_workers, partial(zoo.kill_self, getattr(signal, name))))


@posix
@every_route
def test_a_killed_worker_is_a_crashed_row_and_the_sweep_goes_on(route):
    results = sweep(killing("SIGKILL"), route, num_workers=[1, 0], max_batches=8)
    assert list(results.status) == ["crashed", "ok"]
    assert "SIGKILL" in results.note[0]
    assert "out of memory" in results.note[0]
    assert results.loc[0, ["samples_per_s", "batch_s", "epoch_s"]].isna().all()


@posix
def test_a_bus_error_points_at_shared_memory():
    row = one_row(killing("SIGBUS"), num_workers=2)
    assert row.status == "crashed"
    assert "SIGBUS, which usually means that shared memory is full" in row.note


@both_routes
@pytest.mark.parametrize(
    ("die", "said"), [(partial(ctypes.string_at, 0), "SIGSEGV"), (partial(os._exit, 3), "code 3")]
)
def test_the_kernel_outlives_a_crash_without_workers(route, die, said):
    row = one_row(zoo.Made(lambda index: die() if index == 1 else index), route, num_workers=0)
    assert row.status == "crashed"
    assert said in row.note


@both_kinds_of_worker
def test_a_hang_is_paid_for_once_and_suggests_spawn(route):
    data = zoo.Made(partial(zoo.in_workers, zoo.block))
    results = sweep(data, route, batch_size=[2, 4], num_workers=[1, 2], stall_s=1)
    assert list(results.status) == ["timeout", "skipped", "skipped", "skipped"]
    assert "spawn" in results.note[0]
    assert "must hang the same way" in results.note[3]


def test_a_batch_that_is_only_too_slow_does_not_skip_smaller_ones():
    results = sweep(zoo.Made(wait=0.02), batch_size=[200, 1], num_workers=0, stall_s=1)
    assert list(results.status) == ["timeout", "ok"]


def test_a_step_that_hangs_is_named():
    row = one_row(zoo.Made(), num_workers=0, step=lambda batch: zoo.block(), stall_s=0.5)
    assert row.status == "timeout"
    assert row.note.startswith("The step did not return")


@both_kinds_of_worker
def test_an_exception_is_reported_with_its_index_and_line(route):
    results = sweep(zoo.Made(zoo.fail_at_37), route, batch_size=16, num_workers=[0, 1])
    assert list(results.status) == ["error", "error"]
    assert results.note[0] == results.note[1]
    assert results.note[0].startswith("KeyError: 'no label for this one', at index 37 (raised in fail_at_37")
    assert "zoo.py line" in results.note[0]
    assert 'raise KeyError("no label for this one")' in results.note[0]


@pytest.mark.slow
def test_a_workers_exception_is_reported_however_its_exit_falls():
    results = sweep(zoo.Made(zoo.fail_at_37), batch_size=16, num_workers=3, repeats=20)
    assert set(results.status) == {"error"}, set(results.note)


def test_a_note_names_a_file_without_its_folders(tmp_path):
    row = one_row(zoo.Made(lambda index: (tmp_path / "my data" / "7.jpg").read_bytes()), num_workers=1)
    assert "directory: '7.jpg'" in row.note


def test_a_failing_worker_init_fn_does_not_leave_the_others_waiting():
    row = one_row(zoo.Made(), num_workers=2, worker_init_fn=lambda worker: 1 / (1 - worker))
    assert row.status == "error"
    assert "ZeroDivisionError" in row.note


@both_kinds_of_worker
def test_a_batch_that_cannot_be_pickled_carries_the_workers_message(route):
    row = one_row(zoo.Made(), route, num_workers=1, collate_fn=lambda samples: threading.Lock())
    assert row.status == "error"
    assert "cannot pickle '_thread.lock'" in row.note


def test_batches_that_cannot_fit_are_skipped_with_both_figures(monkeypatch):
    monkeypatch.setattr(machine, "free_shared_memory", lambda: 64 * 2**20)
    monkeypatch.setattr(machine, "free_memory", lambda: 2**30)
    data = zoo.Made(lambda index: torch.zeros(2**18))
    results = sweep(data, batch_size=[32, 1024], num_workers=[0, 2], max_batches=3)
    assert list(results.status) == ["ok", "skipped", "skipped", "skipped"]
    assert "128 MiB of shared memory" in results.note[1]
    assert "64 MiB is free" in results.note[1]
    assert "2 GiB of RAM" in results.note[2]


def hoard(index, kept=[]):  # noqa: B006
    kept.append(b"x" * 2**22 * (index < 1000))
    return index


@both_routes
def test_memory_that_runs_away_ends_the_trial(route, monkeypatch):
    def room():
        used = 0
        for child in psutil.Process().children(recursive=True):
            try:
                used = max(used, child.memory_info().rss)
            except psutil.Error:
                continue
        return max(0, psutil.Process().memory_info().rss + 2**28 - used)

    monkeypatch.setattr(machine, "free_memory", room)
    row = one_row(zoo.Made(hoard, wait=0.001), route, batch_size=256, num_workers=1)
    assert row.status == "crashed"
    assert row.note.startswith("Memory ran away")


@posix
@both_kinds_of_worker
def test_running_out_of_descriptors_names_the_limit(route):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        row = one_row(zoo.Made(zoo.many_tensors), route, num_workers=1, stall_s=10)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert row.status == "error"
    assert "open-file limit of 256" in row.note


def test_unequal_samples_point_at_collate_fn_and_batch_size_1_does_not_win():
    results = sweep(zoo.Made(zoo.ragged), batch_size=[1, 4], num_workers=1, max_batches=8)
    assert list(results.status) == ["ok", "error"]
    assert "collate_fn" in results.note[1]
    assert not dlkit.summarize(results)["best"].any()


@both_kinds_of_worker
def test_workers_that_will_not_stop_are_in_no_figure_and_do_not_hold_up_the_sweep(route, tmp_path):
    hold = partial(zoo.linger, tmp_path / "outlived")
    row = one_row(zoo.Made(length=8), route, num_workers=1, worker_init_fn=hold, max_batches=16)
    assert row.status == "ok"
    assert row.samples / row.samples_per_s < 5  # torch alone waits 5 s for each worker, in each epoch
    assert not (tmp_path / "outlived").exists()


def test_a_loader_that_ignores_its_settings_is_an_error():
    class Fixed(torch.utils.data.DataLoader):
        def __iter__(self):
            return iter(range(5))

    assert "started no workers" in one_row(Fixed(range(5)), num_workers=1).note
