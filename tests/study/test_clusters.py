"""Measuring on a real local Dask cluster, and on submitit's local executor."""

import pickle
import time

import pytest
from torch.utils.data import DataLoader

import dlkit

pytestmark = [pytest.mark.ecosystem, pytest.mark.slow]


@pytest.fixture(params=["dask", "submitit"])
def submit(request, tmp_path):
    """Run a call elsewhere, and return its result."""
    if request.param == "submitit":
        executor = pytest.importorskip("submitit").AutoExecutor(tmp_path / "jobs", cluster="local")
        executor.update_parameters(timeout_min=5)
        yield lambda *call, **options: executor.submit(*call, **options).result()
        return
    distributed = pytest.importorskip("distributed")
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "local_directory": tmp_path}
    with (
        distributed.LocalCluster(n_workers=1, threads_per_worker=1, **local) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield lambda *call, **options: client.submit(*call, pure=False, **options).result(timeout=300)


def test_every_call_runs_elsewhere_and_its_result_comes_back_whole(submit, tmp_path):
    class Waiting:  # as in a cell, it cannot be imported
        def __len__(self):
            return 5000

        def __getitem__(self, index):
            time.sleep(0.002)
            return index

    loader, quiet = DataLoader(Waiting(), 8), {"progress": False, "device": "cpu"}
    with dlkit.watch() as run:
        for _ in zip(range(12), loader, strict=False):
            time.sleep(0.004)

    results = submit(dlkit.sweep, loader, num_workers=[0, 2], ranks=2, save_to=tmp_path / "r.csv", **quiet)
    assert results[["status", "ranks"]].to_numpy().tolist() == [["ok", 2]] * 2
    assert dlkit.load_results(tmp_path / "r.csv").equals(results)
    assert pickle.loads(pickle.dumps(results)).equals(results)

    advice = submit(dlkit.tune, run, budget_s=60, **quiet)  # dask spawns its workers
    assert advice.settings["num_workers"] > 0
    assert advice.loader().num_workers == advice.settings["num_workers"]
    assert "YOUR_" in advice.code

    diagnosis = submit(dlkit.diagnose, loader, step=lambda _: time.sleep(0.001), budget_s=25, **quiet)
    assert diagnosis.bottleneck == "fetch"
    dlkit.report([advice, diagnosis, results], tmp_path / "r.html")
    assert "Where a batch" in (tmp_path / "r.html").read_text("utf-8")
