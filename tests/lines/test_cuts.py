"""What is cached in ordinary code, and that the patch and the loader give the samples that it gave."""

import gc
import importlib.util
import itertools
import math
import random
import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from dlkit.caching.stacked import gathered
from dlkit.caching.store import Budget
from dlkit.checks.fingerprints import fingerprint
from dlkit.common.setting import Setting
from dlkit.diagnosis import examining, remedies
from dlkit.rehearsal.names import Names
from dlkit.study.study import open_study
from dlkit.study.sweep import plan_for
from tests.lines import tally
from tests.routes import needs_fork

pytestmark = needs_fork

HEAD = """import os
import random
import time

import numpy as np
import torch

from tests.lines.tally import note


def slow(seed, size=8):
    note(seed)
    time.sleep(0.002)
    return np.arange(size) + float(seed)


def noisy(x):
    return x + random.random()


class Compose:
    def __init__(self, *transforms):
        self.transforms = list(transforms)

    def __call__(self, x):
        for transform in self.transforms:
            x = transform(x)
        return x


class Slow:
    def __call__(self, x):
        return slow(0) + x


class Data(torch.utils.data.Dataset):
    def __init__(self):
        self.size, self.rng, self.file, self.count = 8, np.random.default_rng(0), None, 0
        self.transform = Compose(Slow(), np.negative, noisy)

    def __len__(self):
        return 60

    def __getitem__(self, index):
"""
NUMBERS = itertools.count()


def count_slow_calls_as_time(monkeypatch, stall_at=math.inf):
    ticks = itertools.count()

    def now():
        tick = next(ticks)
        return 0.002 * len(tally.NOTED) + 1e-7 * tick + (0.2 if tick > stall_at else 0)

    monkeypatch.setattr("dlkit.lines.probing.time", SimpleNamespace(perf_counter=now))


@pytest.fixture(autouse=True)
def _quickly(monkeypatch):
    count_slow_calls_as_time(monkeypatch)
    for name in ("FOLLOW_S", "VARYING_S", "SKIM_S"):
        monkeypatch.setattr(examining, name, 0.04)


def imported(file):
    spec = importlib.util.spec_from_file_location(f"written_{next(NUMBERS)}", file)
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    sys.dont_write_bytecode, before = True, sys.dont_write_bytecode
    spec.loader.exec_module(module)
    sys.dont_write_bytecode = before
    return module


def written(folder, body):
    lines = [line[1:] if line.startswith("<") else f"        {line}" for line in body.split("\n")]
    (file := folder / "data.py").write_text(HEAD + "\n".join(lines) + "\n")
    return file


def examined(data, file):
    plan = plan_for(loader := DataLoader(data, 2), device="cpu")
    request = examining.Request(Setting(2), 2, {"fetch": 0.005, "collate": 1e-5}, {}, [str(file)], 2**30, 0)
    with open_study(plan) as study:
        found = study.run(partial(examining.examine, request))
    assert not found.notes

    def faster(stacked=False):
        names = Names(loader, plan.workload)
        remedy = partial(remedies.stacking, names.spec) if stacked else remedies.caching
        return names.write(remedy(plan.base, found.repeats), pastes=False).make(names.spec).dataset

    return found, faster


def epoch(data, seed):
    """Return every sample's digest, and how often the slow work was done."""
    random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)
    data.rng.bit_generator.state = np.random.default_rng(seed).bit_generator.state
    tally.NOTED.clear()
    return [fingerprint(data[index]) for index in range(len(data))], len(tally.NOTED)


CACHED = {
    "before a draw": "x = slow(index)\nx = x * 2\nx += random.random()\nreturn x, index",
    "after a draw": "shift = self.rng.random()\nx = slow(index)\nreturn x + shift",
    "all of it": "x = slow(index)\nreturn {'x': torch.tensor(x)}",
    "inside one line": "return noisy(slow(index)[2:]), index",
    "twice in one line": "return noisy(slow(index)), noisy(slow(-index))",
    "in a branch": "if self.size:\n    x = slow(index)\n    x = noisy(x)\nelse:\n    x = None\nreturn x",
    "in a try": "try:\n    x = slow(index)\nexcept OSError:\n    return self[0]\nreturn noisy(x)",
    "in a helper": (
        "return self.__load(index) * 2\n<\n<    def __load(self, i):\nx = slow(i)\nreturn noisy(x)"
    ),
    "in a function": (
        "return load(index)\n<\n<def load(i):\n<    # read it\n<    x = slow(i)\n<    return noisy(x)"
    ),
    "in a compose": (
        "x = np.full(8, index)\nif self.transform is not None:\n    x = self.transform(x)\nreturn x"
    ),
    "in a compose in one line": "return self.transform(slow(index)), index",
    "before a rare draw": "x = slow(index)\nif random.random() < 0.02:\n    x = -x\nreturn x * 2",
    "before a draw for one class": "x = slow(index)\nif index == 41:\n    x = noisy(x)\nreturn x * 2",
    "before a new generator": (
        "x = slow(index)\nif index == 41:\n    x += 0 * np.random.default_rng().random()\nreturn x"
    ),
    "beside a counter": "self.count += 1\nx = slow(index)\nreturn x",
    "opened on first use": (
        "if self.file is None:\n    self.file = {0: 1}\nreturn noisy(slow(index + self.file[0]))"
    ),
    "with several results": "a, (b, c) = slow(index), (index, 'é')\nd = a * b\nreturn noisy(d), c, a",
}
SHARED = {
    "once": ("kernel = slow(0)\nreturn noisy(index) * kernel", 1),
    "in an object made for each sample": (
        "return noisy(Filter(3)(index))\n<class Filter:\n<    def __init__(self, size):\nself.bank = "
        "slow(size)\n"
        "<    def __call__(self, x):\nreturn self.bank * x",
        1,
    ),
    "by shard": ("shard = index // 20\nrows = slow(shard, 20)\nreturn noisy(rows[index % 20])", 3),
}
NOT_CACHED = {
    "a random key": "return slow(random.randrange(1000))",
    "after a draw": "x = noisy(index)\nreturn slow(x)",
    "a generator made on the spot": "return slow(index + random.Random().random() // 1)",
    "the time": "return slow(index + time.time() // 1e12)",
    "an epoch": "return slow(index + getattr(self, 'x', self).epoch)\n<    epoch = 0",
    "a setter": "return slow(index, self.size)\n<\n<    def grow(self):\nself.size += 1",
    "a loop": (
        "return slow(index, self.size)\n<\n<def train(data):\n<    for size in (8, 16):\n<        data.size "
        "= size"
    ),
    "an effect": "return logged(index)\n<\n<def logged(i):\n<    return slow(i if i < 99 else print(i))",
    "a setter that calls an operator": (
        "return slow(index, len(self.transform.transforms))\n<\n"
        "<    def grow(self):\nself.transform.__iadd__([noisy])"
    ),
    "the worker": "return slow(index + bool(torch.utils.data.get_worker_info()))",
}


def check_same(folder, body):
    """Return the slow calls in two epochs, for the loader and for the patched file."""
    data = imported(file := written(folder, body)).Data()
    found, faster = examined(data, file)
    own = [epoch(data, seed)[0] for seed in range(2)]
    assert found.repeats.patch, [(each.source, each.varies, each.doubt) for each in found.lines]
    subprocess.run(["git", "apply", "-"], input=found.repeats.patch.encode(), cwd=folder, check=True)
    calls = []
    for changed in (faster(), imported(file).Data()):
        epochs = [epoch(changed, seed) for seed in range(2)]
        assert [samples for samples, _ in epochs] == own, found.repeats.patch
        calls.append([count for _, count in epochs])
    assert epoch(data, 0)[1] >= len(data)
    return calls


@pytest.mark.parametrize("name", CACHED)
def test_work_that_repeats_is_done_once_and_the_samples_stay(name, tmp_path):
    assert [second for _, second in check_same(tmp_path, CACHED[name])] == [0, 0]


@pytest.mark.parametrize("name", SHARED)
def test_work_for_many_samples_pays_in_the_first_epoch(name, tmp_path):
    body, calls = SHARED[name]
    assert check_same(tmp_path, body) == [[calls, 0]] * 2


@pytest.mark.parametrize("name", NOT_CACHED)
def test_what_is_doubtful_follows_its_inputs(name, tmp_path):
    """The work inside `slow` may still be kept, under the arguments that it is given."""
    data = imported(file := written(tmp_path, NOT_CACHED[name])).Data()
    found, _ = examined(data, file)
    assert not found.repeats.whole_repeats
    assert not any(
        each.is_cached
        for each in found.lines
        if "__getitem__" in each.function and each.depth == 0 and "self" in each.source
    )
    assert not any(each.is_method for each in found.repeats.rewrites)
    assert found.lines[0].varies in ("randomly", "unknown")


@pytest.mark.parametrize("patched", [False, True])
def test_the_loader_and_the_patch_follow_what_the_user_changes_later(patched, tmp_path):
    module = imported(file := written(tmp_path, "return self.transform(slow(index, self.size))"))
    data = module.Data()
    found, faster = examined(data, file)
    subprocess.run(["git", "apply", "-"], input=found.repeats.patch.encode(), cwd=tmp_path, check=True)
    changed = imported(file).Data() if patched else faster()
    for name, value in [
        ("size", 8),
        ("size", 1),
        ("transform", module.Compose(np.abs, module.noisy)),
        ("transform", module.noisy),
    ]:
        setattr(data, name, value), setattr(changed, name, value)
        assert epoch(changed, 0)[0] == epoch(data, 0)[0]


SHARED_SETTINGS = {
    "a global": ("SIZE", "module.SIZE = 3"),
    "a global that a helper reads": ("size()", "module.SIZE = 3"),
    "a class attribute": ("self.sizes[0]", "module.Data.sizes[0] = 3"),
    "a class of settings": ("Config.size", "module.Config.size = 3"),
    "a module of settings": ("tally.SIZE", "tally.SIZE = 3"),
    "another module's function": ("tally.size()", "tally.SIZE = 3"),
}


@pytest.mark.parametrize("kept", ["cut", "patched", "stacked"])
@pytest.mark.parametrize("name", SHARED_SETTINGS)
def test_a_cache_follows_a_setting_that_is_kept_outside_the_dataset(name, kept, tmp_path, monkeypatch):
    monkeypatch.setattr(tally, "SIZE", 8)
    size, change = SHARED_SETTINGS[name]
    body = f"slow(index)\nx = slow(index) * {size}\nreturn {'x' if kept == 'stacked' else 'noisy(x)'}"
    body += "\n<    sizes = [8]\n<class Config:\n<    size = 8\n<def size():\n<    return SIZE\n<SIZE = 8"
    module = imported(file := written(tmp_path, f"{body}\n<from tests.lines import tally"))
    found, faster = examined(module.Data(), file)
    if kept == "patched":
        subprocess.run(["git", "apply", "-"], input=found.repeats.patch.encode(), cwd=tmp_path, check=True)
        module = imported(file)
    data = module.Data() if kept == "patched" else faster(stacked=kept == "stacked")
    for factor in (8, 3):
        for _ in range(2):
            tally.NOTED.clear()
            (batch,) = DataLoader(data, 60, collate_fn=gathered)
            assert batch[:, 0].floor().tolist() == [index * factor for index in range(60)]
        assert not tally.NOTED
        exec(change, {"module": module, "tally": tally})


def test_a_method_that_a_subclass_overrides_stays_outside_the_patch(tmp_path):
    body = "x = slow(index)\nreturn self.scaled(x)\n<    def scaled(self, x):\nreturn x\n"
    body += "<class Training(Data):\n<    def scaled(self, x):\nreturn x * self.epoch"
    found, _ = examined(imported(file := written(tmp_path, body)).Data(), file)
    assert found.repeats.patch
    assert not any("scaled" in each.source for each in found.lines if each.is_cached)


@pytest.mark.parametrize("saved", [lambda text: "\ufeff" + text.replace("\n", "\r\n"), str.rstrip])
def test_the_patch_applies_to_a_file_as_people_save_it(saved, tmp_path):
    file = written(tmp_path, "x = slow(index)\nreturn noisy(x)")
    file.write_bytes(saved(file.read_text()).encode())
    found, _ = examined(imported(file).Data(), file)
    subprocess.run(["git", "apply", "-"], input=found.repeats.patch.encode(), cwd=tmp_path, check=True)
    assert b"@dlkit.cached" in file.read_bytes()


def test_a_file_that_was_edited_after_its_import_is_listed_by_calls_and_not_cut(tmp_path):
    data = imported(written(tmp_path, "x = slow(index) + 1\nreturn noisy(x)")).Data()
    found, _ = examined(data, written(tmp_path, "x = slow(index) - 1\nreturn noisy(x)"))
    assert found.lines[0].source == "Data.__getitem__(...)"
    assert not any(each.is_method for each in found.repeats.rewrites)


def test_each_line_says_what_it_varies_with_and_how_much_it_makes(tmp_path):
    body = (
        "a = np.ones(1000)\nb = a * slow(index)[0]\nif random.random() < 0.001:\n    b = -b\nc = b[:10] + 1\n"
        "return c"
    )
    found, _ = examined(imported(file := written(tmp_path, body)).Data(), file)
    own = [each for each in found.lines if each.stage == "fetch" and "Data" in each.where]
    assert [each.varies for each in own] == ["never", "by index", "randomly", "randomly", "randomly"]
    assert [round(own[place].bytes, -3) for place in (0, 3)] == [8000, 0]
    assert max(found.lines, key=lambda each: each.seconds).source == "time.sleep(0.002)"
    assert sum(each.share for each in found.lines if each.stage == "fetch") == pytest.approx(1)


def test_a_call_that_moves_an_open_file_varies_with_its_arguments(tmp_path):
    body = "with open(__file__, 'rb') as file:\n    file.seek(index)\n    return file.read(9)"
    found, _ = examined(imported(file := written(tmp_path, body)).Data(), file)
    assert [each.varies for each in found.lines[1:3]] == ["by index", "by index"]


def test_a_loader_that_is_dropped_gives_its_room_back(tmp_path):
    data = imported(file := written(tmp_path, "return noisy(slow(index))")).Data()
    faster, budget = examined(data, file)[1](), Budget.of(None)
    gc.collect()
    before = budget.used
    epoch(faster, 0)
    assert budget.used > before
    del faster
    assert budget.used <= before


@pytest.mark.parametrize("stall_at", range(1, 140, 28))
def test_one_stall_of_the_machine_loses_no_cut(stall_at, tmp_path, monkeypatch):
    count_slow_calls_as_time(monkeypatch, stall_at)
    file = written(tmp_path, CACHED["before a draw"])
    found, _ = examined(imported(file).Data(), file)
    assert "@dlkit.cached" in found.repeats.patch
