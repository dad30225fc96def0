"""From a starved loop to its lines, one plan, and a loader that gives the same samples."""

import multiprocessing
import pickle
import random
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler, Subset, default_collate

import dlkit
from dlkit.process import machine
from tests import zoo
from tests.routes import needs_fork, one_row

OPTIONS = {"progress": False, "device": "cpu", "torch_threads": 1}
slow = pytest.mark.slow


class Clips(Dataset):
    def __init__(self, length=240):
        self.length, self.scale = length, 1

    def __len__(self):
        return self.length

    def decode(self, index):
        time.sleep(0.01)
        return np.full(2**12, index * self.scale, np.float64)

    def __getitem__(self, index):
        wave = self.decode(index)
        start = random.randrange(100)
        return wave[start : start + 8] + start / 100


class Windows(Clips):
    def __getitem__(self, index):
        return {"x": self.decode(index)[:8], "index": index}


def epoch(loader, seed=0):
    random.seed(seed), torch.manual_seed(seed)
    started = time.perf_counter()
    return list(loader), time.perf_counter() - started


def row(found, check):
    return found.findings.set_index("check").loc[check]


@pytest.mark.checks("plan")
@pytest.mark.parametrize(
    "method", [pytest.param("fork", marks=needs_fork), pytest.param("spawn", marks=slow)]
)
def test_the_plan_caches_what_comes_before_the_draw(method, tmp_path, request):
    if method == "spawn":  # where each trial would wait for a new worker to import torch
        request.getfixturevalue("remedies_win")
    loader = DataLoader(Subset(Clips(), range(200)), 8, True, num_workers=1, multiprocessing_context=method)
    found = dlkit.diagnose(loader, step=0.004, isolation=method, **OPTIONS)
    assert 2 < found.speedup_low <= found.speedup == row(found, "repeated_work").gain <= found.speedup_high, (
        found
    )
    assert '+    @dlkit.cached(reads=["self.scale"])\n' in found.patch
    assert " from epoch 2, with 6.29 MiB of memory." in " ".join(str(found).split())
    top = found.lines.loc[found.lines.seconds.idxmax()]
    assert (top.stage, top.source, top.share > 0.9) == ("fetch", "time.sleep(0.01)", True)

    faster = pickle.loads(pickle.dumps(found)).loader()
    first, second = (torch.cat(epoch(faster, seed)[0])[:, 0].sort().values for seed in range(2))
    assert first.floor().tolist() == second.floor().tolist() == list(range(200))
    assert not first.equal(second)
    for index in range(0, 200, 9):
        samples = [(random.seed(index), each.dataset[index])[1].tolist() for each in (loader, faster)]
        assert samples[0] == samples[1]
    dlkit.report(found, tmp_path / "found.html")
    assert "wave = self.decode(index)" in (tmp_path / "found.html").read_text("utf-8")


class Kept(Clips):
    decode = dlkit.cached(Clips.decode)

    def __getitem__(self, index):
        wave = self.decode(index)
        time.sleep(0.005)
        return wave[:8] + random.random()


@needs_fork
@pytest.mark.checks("plan")
@slow
@pytest.mark.usefixtures("remedies_win")
def test_a_cached_dataset_and_a_loader_that_was_handed_out_are_diagnosed_as_later_epochs_find_them():
    found = dlkit.diagnose(DataLoader(Kept(), 8), step=0.002, **OPTIONS)
    lines = found.lines.set_index("source")
    assert lines.varies["wave = self.decode(index)"] == "by index"
    assert lines.seconds.idxmax() == "time.sleep(0.005)"

    again = dlkit.diagnose(found.loader(), step=1e-5, **OPTIONS)
    assert again.lines.source.str.endswith(" + random.random()").any()
    assert "repeated_work" not in set(again.findings.check)


@pytest.mark.checks
@slow
def test_a_loop_that_waits_for_a_full_cache_is_told_so():
    data = dlkit.cached(zoo.Made(lambda index: list(torch.zeros(200, 4)), 200))
    found = dlkit.diagnose(DataLoader(data, 8, collate_fn=len), step=1e-4, **OPTIONS)
    assert found.lines.source[found.lines.seconds.idxmax()] == "cached(...)"
    assert "reading from the cache" in row(found, "slow_library").advice


@needs_fork
@pytest.mark.checks("plan")
@slow
@pytest.mark.usefixtures("remedies_win")
def test_samples_of_one_shape_are_stacked_in_the_users_order_and_follow_a_change():
    loader = DataLoader(data := Windows(100), 16, shuffle=True, drop_last=True, num_workers=2)
    found = dlkit.diagnose(loader, **OPTIONS)
    faster, others = found.loader(), set(multiprocessing.active_children())
    assert (type(faster), faster.num_workers, len(faster)) == (DataLoader, 0, 6), found
    for seed, data.scale in enumerate([1, 1, 1, 2]):
        own, new = (epoch(each, seed)[0] for each in (DataLoader(data, 16, True, drop_last=True), faster))
        assert [each["x"].tolist() for each in own] == [each["x"].tolist() for each in new]
        new[0]["x"].zero_()
        assert not set(multiprocessing.active_children()) - others
    assert next(iter(DataLoader(faster.dataset, 2)))["index"].tolist() == [0, 1]
    both = dlkit.compare({"before": loader, "after": faster}, device="cpu", repeats=2)
    assert (both.verdict[1], both.same_output[1]) == ("faster", True)


class Frames(Clips):
    rows = "the user's own"

    def __getitem__(self, index):
        return self.decode(index).repeat(16)


@needs_fork
@pytest.mark.checks("plan")
@slow
@pytest.mark.usefixtures("remedies_win")
def test_large_batches_are_gathered_ahead_and_still_follow_a_change_and_a_break(monkeypatch):
    loader = DataLoader(data := Frames(50), 4, shuffle=True, num_workers=1)
    faster = dlkit.diagnose(loader, **OPTIONS).loader()
    assert (faster.num_workers, faster.dataset.rows) == (0, Frames.rows)
    others = set(multiprocessing.active_children())
    with torch.inference_mode():
        next(iter(faster))
    assert not set(multiprocessing.active_children()) - others
    for seed in range(3):
        own, new = (epoch(each, seed)[0] for each in (DataLoader(data, 4, True), faster))
        assert torch.cat(own).equal(torch.cat(new))
        new[1].zero_()
    monkeypatch.delattr("dlkit.study.trial.own_copy")  # a second copy would be timed as part of the step
    row = one_row(faster, step=torch.Tensor.zero_, num_workers=0, max_batches=4, isolation="fork")
    assert (row.dataset, row.status) == ("Frames", "ok")
    batches = iter(faster)
    next(batches)
    data.scale = 0
    assert not next(batches).any()


@needs_fork
@pytest.mark.checks("plan")
@slow
def test_the_gain_is_for_the_share_that_fits(monkeypatch):
    monkeypatch.setattr(machine, "free_memory", lambda: 2000 * 2**15)
    monkeypatch.setattr("dlkit.diagnosis.planning._tuned", lambda *_: None)
    found = dlkit.diagnose(DataLoader(Clips(2000), 8, shuffle=True), **OPTIONS)
    assert 1.6 < found.speedup < 2.2
    assert "Only 50% of that fits" in row(found, "repeated_work").advice


@needs_fork
@pytest.mark.checks("plan")
@slow
def test_workers_that_restart_for_short_epochs_get_settings():
    def start(worker):
        time.sleep(0.15)

    loader = DataLoader(zoo.Made(zoo.augmented, 32), 4, num_workers=1, worker_init_fn=start)
    found = dlkit.diagnose(loader, step=0.02, **OPTIONS)
    assert "They restart in each epoch" in row(found, "settings").evidence
    assert found.speedup > 1.5
    assert found.loader().persistent_workers or not found.loader().num_workers


@pytest.mark.checks
def test_a_streams_lines_and_a_collate_functions_are_listed():
    class Counting(IterableDataset):
        def __iter__(self):
            for index in range(10**6):
                total = sum(each * each for each in range(40_000))
                yield total + index

    def collate(samples):
        time.sleep(0.002)
        return default_collate(samples)

    found = dlkit.diagnose(DataLoader(Counting(), 8, collate_fn=collate), step=0.0002, **OPTIONS)
    tops = found.lines.loc[found.lines.groupby("stage").seconds.idxmax()]
    assert list(tops.source) == ["time.sleep(0.002)", "total = sum(each * each for each in range(40_000))"]
    assert tops.varies.iloc[1] == "never"
    assert "do it once" in row(found, "slow_code").advice


@pytest.mark.checks
@slow
def test_the_line_that_widens_a_batch_is_named():
    frame = torch.zeros(3, 512, 512, dtype=torch.uint8)

    def make(index):
        pixels = frame.flip(int(random.random() < 0.5))
        return pixels.float()

    found = dlkit.diagnose(zoo.Made(make, 4000), batch_size=8, num_workers=2, step=0.001, **OPTIONS)
    assert any("4 times as large" in each and "pixels.float()" in each for each in found.findings.evidence)


@pytest.mark.parametrize("budget_s", [0.05, 3])
def test_a_short_budget_gives_a_partial_answer(budget_s):
    found = dlkit.diagnose(DataLoader(Clips(), 8), step=0.004, budget_s=budget_s, **OPTIONS)
    assert "budget_s ran out" in str(found)
    assert (found.speedup, type(found.loader().dataset)) == (1, Clips)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak memory as Linux gives it")
@slow
def test_a_lazy_sampler_over_a_billion_indices_needs_little_memory():
    code = f"""
import resource, dlkit
from {__name__} import *
found = dlkit.diagnose(DataLoader(zoo.Made(length=10**9, wait=0.001), 8, sampler=Lazy()), **OPTIONS)
print("Left out" in str(found), resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss < 2**20)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["False", "True"]


class Lazy(Sampler):
    def __iter__(self):
        return (index * 7919 % 10**9 for index in range(10**9))


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS does not report private memory")
@pytest.mark.checks("memory_growth")
@slow
def test_only_real_growth_is_found_and_with_its_line():
    class Keeping(zoo.Made):
        def __getitem__(self, index):
            self.seen[index] = np.ones(2**11)
            return super().__getitem__(index)

    plain, keeping = zoo.Made(length=10**6, wait=0.0005), Keeping(length=10**6, wait=0.0005)
    keeping.seen = {}
    one, two = (
        dlkit.diagnose(DataLoader(each, 8, True, num_workers=1), **OPTIONS) for each in (plain, keeping)
    )
    assert "memory_growth" not in set(one.findings.check)
    assert "self.seen[index]" in row(two, "memory_growth").evidence


@pytest.mark.checks
@slow
def test_a_slow_line_of_a_librarys_dataset_is_laid_at_the_users_line_that_calls_it():
    class Rows(Dataset):
        table = torch.utils.data.TensorDataset(*[torch.zeros(200)] * 2000)

        def __len__(self):
            return 200

        def __getitem__(self, index):
            return self.table[index][0]

    assert (
        "`return self.table[index][0]`" in dlkit.diagnose(Rows(), step=1e-4, **OPTIONS).findings.evidence[0]
    )


@pytest.mark.checks
@slow
def test_a_slow_torch_module_is_named_by_its_own_class():
    class Projected(Dataset):
        layer = torch.nn.Linear(2**11, 2**11).requires_grad_(False)

        def __len__(self):
            return 200

        def __getitem__(self, index):
            return self.layer(torch.ones(8, 2**11))[0]

    assert "`Linear.forward`" in dlkit.diagnose(Projected(), step=1e-4, **OPTIONS).findings.evidence[0]
