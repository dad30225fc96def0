"""Measuring on a real local Dask cluster, and on submitit's local executor."""

import pickle
import time

import pytest
from torch.utils.data import DataLoader

import dlkit

pytestmark = [pytest.mark.ecosystem, pytest.mark.slow]


QUIET = {"progress": False, "device": "cpu"}


@pytest.fixture
def loader():
    class Waiting:  # as in a cell, it cannot be imported
        def __len__(self):
            return 5000

        def __getitem__(self, index):
            time.sleep(0.002)
            return index

    return DataLoader(Waiting(), 8)


@pytest.fixture
def client(tmp_path):
    from distributed import Client, LocalCluster

    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "local_directory": tmp_path}
    with LocalCluster(n_workers=1, threads_per_worker=1, **local) as cluster, Client(cluster) as client:
        yield client


def test_a_dask_worker_sweeps_with_ranks_and_the_results_come_back_whole(client, loader, tmp_path):
    options = {"num_workers": 1, "ranks": 2, "save_to": tmp_path / "r.csv", **QUIET}
    results = client.submit(dlkit.sweep, loader, pure=False, **options).result(timeout=300)
    assert results[["status", "ranks"]].to_numpy().tolist() == [["ok", 2]]
    assert dlkit.load_results(tmp_path / "r.csv").equals(results)
    assert pickle.loads(pickle.dumps(results)).equals(results)


def test_a_run_goes_to_a_job_and_advice_and_a_diagnosis_come_back_whole(loader, tmp_path):
    import submitit

    executor = submitit.AutoExecutor(tmp_path / "jobs", cluster="local")
    executor.update_parameters(timeout_min=5)
    with dlkit.watch() as run:
        for _ in zip(range(12), loader, strict=False):
            time.sleep(0.004)

    advice = executor.submit(dlkit.tune, run, num_workers=2, max_batches=12, **QUIET).result()
    assert advice.loader().num_workers == advice.settings["num_workers"] == 2
    assert "YOUR_" in advice.code

    options = {"step": lambda _: time.sleep(0.001), "budget_s": 6, **QUIET}
    diagnosis = executor.submit(dlkit.diagnose, loader, **options).result()
    assert diagnosis.bottleneck == "fetch"
    dlkit.report([advice, diagnosis], tmp_path / "r.html")
    assert "Where a batch" in (tmp_path / "r.html").read_text("utf-8")
