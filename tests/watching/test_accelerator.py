"""Timing by a device's events: on a made-up device everywhere, and on a real one where there is one."""

import time
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader

import dlkit
from tests import zoo


@pytest.fixture
def queue_work(clock, monkeypatch):
    """Make torch.cuda a device that runs its queue on the fake clock, and has no way to be waited for."""
    device = SimpleNamespace(free=0)

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self, stream):
            self.at = max(device.free, clock.now)

        def query(self):
            return self.at <= clock.now

        def elapsed_time(self, later):
            assert later.query()
            return (later.at - self.at) / 1e6

    stream = SimpleNamespace(device=torch.device("cuda:1"))
    stand_ins = {
        "Event": Event,
        "is_initialized": lambda: True,
        "device_count": lambda: 2,
        "memory_reserved": lambda index: index,
        "current_stream": {1: stream}.get,
        "synchronize": None,
    }
    for name, value in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, value)

    def queue(seconds):
        device.free = max(device.free, clock.now) + round(seconds * 1e9)

    return queue


@pytest.mark.parametrize(("load_s", "wait_fraction"), [(0.02, 0), (0.1, 0.5)])
def test_only_the_wait_that_leaves_the_device_idle_counts(clock, queue_work, load_s, wait_fraction):
    with dlkit.watch() as run:
        for _ in clock.loader(100, load_s):
            queue_work(0.05)
    clock.sleep(10)
    row = run.summary.iloc[0]
    assert row.batches == 100
    assert row.wait_fraction == pytest.approx(wait_fraction, abs=0.02)
    assert row.step_s == pytest.approx(0.05, rel=0.02)
    assert "cuda:1" in str(run)


@pytest.mark.gpu
@pytest.mark.parametrize(("load_steps", "wait_fraction"), [(0.3, 0), (2, 0.5)])
def test_a_real_devices_idle_time(load_steps, wait_fraction):
    matrix = torch.rand(4096, 4096, device=torch.accelerator.current_accelerator())

    def step():
        for _ in range(8):
            matrix @ matrix

    for _ in range(2):
        started = time.perf_counter()
        step()
        torch.accelerator.synchronize()
    step_s = time.perf_counter() - started
    with dlkit.watch() as run:
        for _ in DataLoader(zoo.Made(length=40, wait=load_steps * step_s)):
            step()
    torch.accelerator.synchronize()
    assert run.summary.wait_fraction[0] == pytest.approx(wait_fraction, abs=0.15)
    assert dlkit.sweep(run, num_workers=1, pin_memory=[False, True]).status.tolist() == ["ok", "ok"]
