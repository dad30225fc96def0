"""Data that fails late: no setting wins by not reaching it."""

import os
import time

import pytest
import torch
from torch.utils.data import IterableDataset, Subset, get_worker_info

import dlkit
from tests.routes import sweep


class Corrupt:
    def __len__(self):
        return 1000

    def __getitem__(self, index):
        if index == 150:
            raise OSError("truncated")
        return torch.zeros(2)


class OddShape(Corrupt):
    def __getitem__(self, index):
        return torch.zeros(2 + (index == 150))


class CorruptStream(IterableDataset):
    def __iter__(self):
        return (Corrupt()[index] for index in range(1000))


class OnlyAlone(Corrupt):
    def __getitem__(self, index):
        if get_worker_info() and index == 40:
            raise OSError("not in a worker")
        return index


class OnlyInWorkers(Corrupt):
    def __getitem__(self, index):
        return get_worker_info().id * 0


@pytest.mark.parametrize(
    "data", [Corrupt(), Subset(Corrupt(), range(900)), OddShape(), CorruptStream()], ids=type
)
def test_a_setting_that_stops_short_of_bad_data_is_not_recommended(data, tmp_path):
    results = sweep(data, batch_size=[2, 64], num_workers=0, max_batches=10)
    assert results["status"].tolist() == ["ok", "error"]
    dlkit.save_results(results, tmp_path / "r.csv")
    summary = dlkit.summarize(dlkit.load_results(tmp_path / "r.csv"))
    assert not summary[["best", "tied", "recommended"]].any(axis=None)
    assert "Every setting would meet this" in summary["note"][0]


def test_a_bad_sample_in_the_first_batch_of_a_worker_is_blamed_by_its_index():
    results = sweep(Corrupt(), batch_size=[2, 256], num_workers=1, max_batches=10)
    assert not dlkit.summarize(results)["recommended"].any()
    assert "index 150" in results["note"][1]


@pytest.mark.parametrize(("data", "workers"), [(OnlyAlone(), 0), (OnlyInWorkers(), 1)])
def test_a_failure_that_belongs_to_a_setting_leaves_the_others_free_to_win(data, workers):
    summary = dlkit.summarize(sweep(data, batch_size=8, num_workers=[0, 1], max_batches=10))
    assert sorted(summary["status"]) == ["error", "ok"]
    assert summary.loc[summary["recommended"], "num_workers"].tolist() == [workers]


class SlowCorrupt(Corrupt):
    def __getitem__(self, index):
        time.sleep(0.01)
        return super().__getitem__(index)


@pytest.mark.slow
def test_tune_says_to_fix_the_data():
    advice = dlkit.tune(SlowCorrupt(), batch_size=4, num_workers=[0, 8], progress=False, device="cpu")
    assert repr(advice).startswith("Fix the data first")
    assert "index 150" in advice.caveats[0]


class Fatal(Corrupt):
    def __getitem__(self, index):
        if index == 150:
            os._exit(3)
        return index


class FatalInWorkers(Corrupt):
    def __getitem__(self, index):
        if get_worker_info() and index == 40:
            os._exit(3)
        return index


class CorruptInBulk(Corrupt):
    def __len__(self):
        return 90_000

    def __getitems__(self, indices):
        return [Corrupt()[index - 80_000] for index in indices]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_sample_that_ends_the_process_counts_as_one_that_raises(workers):
    results = sweep(Fatal(), batch_size=[2, 64], num_workers=workers, max_batches=10)
    assert results["status"].tolist() == ["ok", "crashed"]
    assert not dlkit.summarize(results)["recommended"].any()


def test_a_crash_that_needs_workers_leaves_no_workers_free_to_win():
    summary = dlkit.summarize(sweep(FatalInWorkers(), batch_size=8, num_workers=[0, 1], max_batches=10))
    assert summary.loc[summary["recommended"], "num_workers"].tolist() == [0]


def test_an_error_among_thousands_of_indices_is_the_users_own():
    options = {"sampler": range(70_000, 90_000), "num_workers": 1, "max_batches": 4}
    results = sweep(CorruptInBulk(), batch_size=[2, 8192], **options)
    assert results["note"][1].startswith("OSError: truncated")
    assert not dlkit.summarize(results)["recommended"].any()
