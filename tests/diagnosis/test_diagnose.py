import sys
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import dlkit
from dlkit.checks.reader import Read
from dlkit.common.setting import Setting
from dlkit.diagnosis import faults
from dlkit.diagnosis.examining import Examined
from dlkit.diagnosis.reads import Scan
from dlkit.diagnosis.stages import Work, stage_times
from dlkit.diagnosis.worker_report import WorkerReport
from dlkit.study.caches import Cache
from tests import zoo
from tests.routes import needs_fork


def diagnose(data, **options):
    return dlkit.diagnose(data, progress=False, device="cpu", torch_threads=1, **options)


def finding(diagnosis, check):
    return diagnosis.findings.set_index("check").evidence[check]


class Compose:
    def __init__(self, *transforms):
        self.transforms = list(transforms)

    def __call__(self, value):
        for transform in self.transforms:
            value = transform(value)
        return value


class Pause:
    def __init__(self, seconds):
        self.seconds = seconds

    def __call__(self, value):
        time.sleep(self.seconds)
        return value


class SlowSampler:
    def __iter__(self):
        return map(Pause(0.003), range(100))


@pytest.mark.checks
def test_a_starved_loop_gets_its_costliest_line_and_its_transforms_are_told_apart():
    data = zoo.Made(Compose(Pause(0.001), Pause(0.006), zoo.augmented), length=120)
    found = diagnose(DataLoader(data, 4, num_workers=2), step=0.002)
    assert found.bottleneck == "fetch"
    assert list(found.findings.columns) == ["check", "evidence", "advice", "gain", "gain_low", "gain_high"]
    assert "time.sleep(self.seconds)" in finding(found, "slow_library")
    assert (found.speedup, found.patch) == (1, "")
    transforms = found.hotspots[found.hotspots["where"] == "transform"]
    assert list(transforms.function[:2]) == ["make[1] Pause", "make[0] Pause"]
    assert "times as fast if loading were free" in " ".join(str(found).split())
    chart = found._repr_card_().figure.draw()
    assert list(chart.data[0].y) == ["sampler", "fetch", "collate", "handover", "step"]


@pytest.mark.parametrize(
    ("stage", "data", "options"),
    [
        ("sampler", zoo.Made(), {"sampler": SlowSampler()}),
        ("collate", zoo.Made(length=100), {"collate_fn": Pause(0.02)}),
        (
            "handover",
            zoo.Made(lambda index: [torch.empty(1) for _ in range(100)], length=60),
            {"collate_fn": list, "num_workers": 1, "batch_size": 1},
        ),
        ("step", zoo.Made(length=100), {"step": 0.02}),
    ],
)
@pytest.mark.checks
def test_a_planted_bottleneck_is_named(stage, data, options):
    assert diagnose(data, **{"batch_size": 4, "num_workers": 0} | options).bottleneck == stage


@pytest.mark.checks("lost_in_workers", "slow_samples")
@pytest.mark.slow
def test_workers_that_draw_the_same_augmentations_and_a_few_slow_samples():
    data = zoo.OwnGenerator()
    data.length, data.make = 200, lambda index: Pause(0.05 * (index in (17, 130)))(index)
    found = diagnose(data, batch_size=4, num_workers=2)
    assert "`dataset.rng`" in finding(found, "same_augmentations")
    named = finding(found, "slow_samples").rpartition(": ")[2].rstrip(".").split(", ")
    assert {"17", "130"} <= set(named)  # on a busy machine another may be slow twice


@pytest.mark.checks("idle_workers")
@pytest.mark.slow
def test_two_shards_leave_two_of_four_workers_idle():
    found = diagnose(zoo.Shards(), batch_size=8, num_workers=4)
    assert finding(found, "idle_workers").startswith("2 of 4 workers are idle")


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS does not report private memory")
@pytest.mark.checks("memory_growth")
@pytest.mark.slow
def test_a_million_strings_grow_each_workers_memory():
    found = diagnose(zoo.Strings(), batch_size=64, num_workers=1, shuffle=True)
    assert "MiB" in finding(found, "memory_growth")


@pytest.mark.slow
@pytest.mark.usefixtures("remedies_win")
def test_a_dataset_that_works_only_in_a_worker_is_diagnosed():
    def connect(worker):
        torch.utils.data.get_worker_info().dataset.make = Pause(0.005)

    found = diagnose(zoo.Made(None, length=60), batch_size=4, num_workers=1, worker_init_fn=connect)
    assert (found.bottleneck, found.hotspots.function[0]) == ("fetch", "Pause.__call__")


@pytest.mark.slow
def test_a_bare_stream_is_checked_as_if_it_had_workers():
    found = diagnose(zoo.Stream(length=100, sharded=False), batch_size=4)
    assert list(found.findings.check) == ["repeated_samples"]
    assert "get_worker_info" in found.findings.advice[0]


@needs_fork
@pytest.mark.checks("wrong_data")
@pytest.mark.slow
def test_a_shared_file_is_a_finding(tmp_path):
    data = zoo.OpenFile(tmp_path / "rows")
    with data.file:
        assert "one file position" in finding(
            diagnose(data, batch_size=4, num_workers=2, multiprocessing_context="fork"), "corrupt_samples"
        )


@pytest.mark.checks("in_memory")
@pytest.mark.slow
@pytest.mark.usefixtures("remedies_win")
def test_tensors_in_memory_are_a_finding():
    rows = TensorDataset(torch.rand(2000, 4))
    found = dlkit.diagnose(rows, batch_size=16, num_workers=0, torch_threads=1, device="cpu", progress=False)
    assert "dlkit.TensorDataLoader(rows, batch_size=16)" in found.findings.advice[0]
    assert "TensorDataset.__getitem__" in str(found)
    assert "<genexpr>" in " ".join(found.hotspots.function)


@pytest.mark.checks
def test_the_users_source_stays_text_and_keeps_its_secrets():
    def make(index):
        time.sleep(0.002 * len({"<u>": "https://me:hunter2@host/a"}))
        return index

    found = diagnose(zoo.Made(make), batch_size=2, num_workers=0)
    html = found._repr_html_()
    assert ("&lt;u&gt;" in html, "<u>" in html, "hunter2" in html + str(found.lines.source.tolist())) == (
        True,
        False,
        False,
    )


def report(**changes):
    quiet = {
        "growth": (0, 0),
        "reads": 100,
        "length": 10**6,
        "copied": 0,
        "busy_threads": 1,
    }
    return WorkerReport(delivered=True, **quiet | changes)


@pytest.mark.parametrize(
    ("threads", "busy", "needs_a_gain"),
    [(2, 1, [True]), (16, 1, [False]), (1, 4, [False]), (1, 1, [])],
)
def test_threads_are_oversubscribed_only_with_evidence(threads, busy, needs_a_gain, monkeypatch):
    monkeypatch.setattr(faults, "usable_cores", lambda: 2)
    seen = SimpleNamespace(
        setting=Setting(num_workers=2, torch_threads=threads),
        reports=[report(busy_threads=busy)] * 2,
        workload=SimpleNamespace(stand_in=None),
    )
    found = faults.oversubscribed_threads(seen)
    assert [bool(each.trial) and not each.is_fault for each in found] == needs_a_gain


@pytest.mark.parametrize(
    ("changes", "found"),
    [
        ({"growth": (2**18, 2**18), "holders": ("names",)}, True),
        ({"growth": (2**18, 2**18)}, False),
        ({"growth": (2**22, 0), "holders": ("names",)}, False),
        ({"copied": 2**26}, True),
    ],
)
def test_slow_steady_growth_counts_but_one_allocation_does_not(changes, found):
    assert (
        bool(list(faults.memory_growth(SimpleNamespace(reports=[report(**changes)], examined=Examined()))))
        == found
    )


def test_workers_share_out_waits_freely_but_cpu_work_only_up_to_the_cores():
    work = {"fetch": Work(0.08, 0.0), "collate": Work(0.08, 0.08)}
    assert np.allclose([each.effective_s for each in stage_times(work, 8, 2)[1:3]], [0.01, 0.04])


def test_a_failing_setting_and_an_axis_are_clear_errors():
    with pytest.raises(RuntimeError, match="index 37"):
        diagnose(zoo.Made(zoo.fail_at_37), batch_size=64)
    with pytest.raises(ValueError, match="one setting"):
        diagnose(zoo.Made(), num_workers=[0, 1])


class Numbered(DataLoader):
    def __iter__(self):
        return ({"number": number, "rows": rows} for number, rows in enumerate(super().__iter__()))


@pytest.mark.checks
def test_the_step_is_timed_on_what_a_subclass_of_the_loader_yields():
    def step(batch):
        time.sleep(0.002 * len(batch["rows"]))

    assert diagnose(Numbered(range(4000), batch_size=4), step=step).bottleneck == "step"


def log_of(seconds):
    return [Read([key], each, 0) for key, each in seconds.items()]


def test_a_sample_is_slow_only_if_it_is_so_twice():
    first = log_of(dict.fromkeys(range(50), 0.001) | {7: 0.2, 9: 0.5, 11: 0.003})
    assert [read.keys for read in Scan(first, []).outliers] == [[9], [7]]
    assert Scan(first, log_of({9: 0.001, 7: 0.1})).slow == {"7": 0.1}


@pytest.mark.parametrize(
    ("again_s", "fresh_s", "fresh_again_s", "verdict"),
    [
        (0.004, 0, 0, None),  # no cache
        (1e-5, 1e-5, 1e-5, False),  # the system's, which lasts
        (1e-5, 0.005, 0.004, False),  # a busy moment
        (1e-5, 0.005, 1e-5, True),
    ],
)
def test_a_cache_is_lost_only_if_a_new_process_has_to_fill_it(again_s, fresh_s, fresh_again_s, verdict):
    first, again, *fresh = (
        log_of(dict.fromkeys(range(5), s)) for s in (0.005, again_s, fresh_s, fresh_again_s)
    )
    cache = Cache.shown_by(first, again)
    assert (cache and cache.is_lost_in(list(zip(*fresh, strict=True)))) is verdict
