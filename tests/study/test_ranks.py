"""Several ranks at once, in real processes."""

import json
import os
import pickle
import signal
import subprocess
import sys
import time

import pandas as pd
import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

import dlkit
from dlkit.process import machine
from tests import zoo
from tests.results.frames import frame, grid
from tests.routes import both_routes, needs_fork, one_row, planned, sweep

pytestmark = pytest.mark.usefixtures("leaves_nothing")


class Note:
    """A step that writes down what its rank was given."""

    def __init__(self, folder):
        self.folder = folder

    def __call__(self, batch):
        with (self.folder / os.environ["RANK"]).open("a") as file:
            file.write(json.dumps(batch.tolist()) + "\n")

    def read(self, rank, batches):
        lines = (self.folder / str(rank)).read_text().splitlines()[:batches]
        return [index for line in lines for index in json.loads(line)]


DATA = list(range(24))
LOADERS = {
    "in order": DataLoader(DATA, 4),
    "shuffled": DataLoader(DATA, 4, shuffle=True),
    "own batches": DataLoader(DATA, batch_sampler=[DATA[at : at + 4] for at in range(0, 24, 4)]),
    "distributed": DataLoader(DATA, 4, sampler=DistributedSampler(DATA, 3, 2)),
    "distributed for another count": DataLoader(DATA, 4, sampler=DistributedSampler(DATA, 2, 0)),
    "distributed inside": DataLoader(
        DATA, batch_sampler=BatchSampler(DistributedSampler(DATA, 1, 0), 4, False)
    ),
}


@needs_fork
@pytest.mark.parametrize("kind", LOADERS)
def test_the_ranks_share_each_epoch_out_between_them(kind, tmp_path):
    step = Note(tmp_path)
    row = one_row(LOADERS[kind], step=step, ranks=3, num_workers=0, max_batches=4)
    assert (row.status, row.ranks, row.samples, row.batches, row.torch_threads) == ("ok", 3, 48, 4, 1)
    assert sorted(index for rank in range(3) for index in step.read(rank, 2)) == DATA
    assert LOADERS["distributed"].sampler.rank == 2


class SlowInRankOne:
    def __init__(self, fault=None):
        self.fault = fault

    def __len__(self):
        return 10_000

    def __getitem__(self, index):
        if os.environ.get("RANK") == "1":
            time.sleep(0.02)
            if self.fault:
                self.fault()
        return index


@both_routes
def test_the_slowest_rank_sets_the_pace_and_figures_are_totals(route):
    row = one_row(SlowInRankOne(), route, ranks=2, batch_size=2, num_workers=1, max_batches=12)
    assert row.status == "ok"
    assert row.batch_s > 0.03
    assert row.samples_per_s * row.batch_s == pytest.approx(4)
    assert row.epoch_s > 2500 * 0.03
    assert "RANK" not in os.environ


@needs_fork
@pytest.mark.parametrize(
    ("fault", "status", "said"),
    [
        (lambda: 1 / 0, "error", "ZeroDivisionError"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "crashed", "That was in rank 1"),
        (lambda: os._exit(0), "crashed", "That was in rank 1"),
        (lambda: time.sleep(100), "timeout", "No batch came"),
    ],
)
def test_one_ranks_failure_is_one_row(fault, status, said):
    results = sweep(SlowInRankOne(fault), ranks=3, batch_size=2, num_workers=[1, 0], stall_s=1.5)
    assert results["status"].tolist() == [status] * 2
    assert results["note"].str.contains(said).all()


class Uneven(IterableDataset):
    def __iter__(self):
        return iter(range(40 - 20 * int(os.environ.get("RANK", "0"))))


@needs_fork
def test_an_epoch_of_a_stream_ends_with_its_shortest_rank():
    row = one_row(Uneven(), ranks=2, batch_size=4, num_workers=0, max_batches=10)
    assert (row.status, row.batches, row.samples) == ("ok", 10, 80)
    assert "RANK and WORLD_SIZE" in row.note


@needs_fork
def test_the_memory_guard_counts_every_rank(monkeypatch):
    monkeypatch.setattr(machine, "free_memory", lambda: 30 * 2**20)
    data = torch.zeros(1, 2**20).expand(99, -1)
    rows = [one_row(data, ranks=ranks, batch_size=1, num_workers=0, max_batches=4) for ranks in (1, 4)]
    assert [row.status for row in rows] == ["ok", "skipped"]


def test_ranks_are_never_pooled_and_charts_say_per_rank():
    results = frame(*grid(), *grid(ranks=4, scale=2))
    assert dlkit.summarize(results).query("recommended")["ranks"].tolist() == [1, 4]
    assert dlkit.plot.workers(results.query("ranks == 4")).layout.xaxis.title.text == "Workers per rank"


@needs_fork
@pytest.mark.slow
def test_advice_is_for_each_rank():
    loader = DataLoader(zoo.Made(int, length=100_000, wait=0.015), 4)
    advice = dlkit.tune(loader, step=0.02, ranks=2, progress=False, device="cpu")
    assert "workers per rank" in repr(advice).replace("\n", " ")
    assert set(advice.results["ranks"]) == {2}
    assert "set_num_threads" not in advice.code


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"ranks": 0}, ValueError),
        ({"ranks": [2]}, TypeError),
        ({"ranks": 2, "isolation": "none"}, ValueError),
    ],
)
def test_bad_ranks_are_refused(options, error):
    with pytest.raises(error, match="ranks="):
        planned(**options)


def test_each_rank_sees_another_gpu_first(monkeypatch):
    monkeypatch.setattr(machine, "hardware", lambda: machine.Hardware("a machine", "cuda", 3))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert machine.own_device(1) == {"CUDA_VISIBLE_DEVICES": "1,2,0"}
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    assert machine.own_device(3) == {"CUDA_VISIBLE_DEVICES": "6,4"}


LAUNCHED = """
import os, pickle, warnings, dlkit, torch.distributed as dist
from dlkit.process import machine
from torch.utils.data import DataLoader, DistributedSampler

if __name__ == "__main__":
    dist.init_process_group("gloo")
    data = list(range(64))
    with dlkit.watch() as run:
        list(DataLoader(data, 4, sampler=DistributedSampler(data)))
    with warnings.catch_warnings(record=True) as alone:
        if not dist.get_rank():
            dlkit.sweep(data, num_workers=0, progress=False, device="cpu")
    machine.hardware()  # which takes seconds the first time, if there is a GPU
    dist.barrier()
    with warnings.catch_warnings(record=True) as together:
        dlkit.sweep(data, num_workers=0, repeats=3, progress=False, device="cpu")
    with open(f"{dist.get_rank()}.pickle", "wb") as file:
        pickle.dump((run, *([str(each.message) for each in said] for said in (alone, together))), file)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="gloo is kept on loopback by Linux's name for it")
def test_under_torchrun_a_run_brings_its_ranks_and_sweeps_at_once_warn(tmp_path):
    (tmp_path / "train.py").write_text(LAUNCHED)
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    local = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "train.py"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([*launch, *local], cwd=tmp_path, env=environment, check=True, timeout=300)
    for rank in (0, 1):
        run, alone, together = pickle.loads((tmp_path / f"{rank}.pickle").read_bytes())
        assert not alone
        assert ["spoil each other" in said for said in together] == [True]
    rows = pd.concat([sweep(run, num_workers=0), sweep(run, num_workers=0, ranks=1)])
    assert rows[["ranks", "status"]].to_numpy().tolist() == [[2, "ok"], [1, "ok"]]
    assert "of 64 samples" in rows["note"].iloc[0]
