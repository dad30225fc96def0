"""Advice never silently changes which samples arrive, their randomness, or a cache."""

import functools
import itertools
import math
import random
import time

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset, get_worker_info

import dlkit
from tests import zoo
from tests.rehearsal.offers import offered, pasted, withheld
from tests.routes import needs_fork

QUIET = {"progress": False, "device": "cpu", "budget_s": 60}
BRIEF = QUIET | {"max_batches": 8}
slow = pytest.mark.slow
pytestmark = needs_fork


def said(advice):
    """Return the caveats, after checking that the card and the text show them all."""
    for caveat in advice.caveats:
        assert "".join(caveat.split()) in "".join(str(advice).split())
        assert caveat[:20] in advice._repr_html_()
    return " ".join(advice.caveats)


class SplitInTwo(IterableDataset):
    def __iter__(self):
        info = get_worker_info()
        for index in itertools.count(info.id % 2, min(2, info.num_workers)) if info else itertools.count():
            time.sleep(0.005)
            yield index


@slow
def test_a_stream_is_checked_at_the_worker_count_that_is_advised():
    advice = dlkit.tune(DataLoader(SplitInTwo(), 8, num_workers=2), step=0.004, **QUIET)
    assert advice.settings["num_workers"] == 2
    assert "Workers repeat one another" in said(advice)


@slow
def test_a_stream_that_cannot_be_checked_and_is_not_split_gets_no_more_workers():
    data = zoo.Stream(lambda index: index + torch.rand(3), 3000, sharded=False, wait=0.002)
    assert "never reads `get_worker_info().num_workers`" in withheld(DataLoader(data, 8), num_workers=2)


@slow
def test_workers_that_would_each_drop_a_short_batch_of_a_small_stream_are_withheld():
    loader = DataLoader(zoo.Stream(length=250), 32, drop_last=True)
    assert "192 samples, where yours has 224, as each" in withheld(loader, num_workers=2)


class Curriculum(zoo.Made):
    stage = 0

    def set_epoch(self, epoch):
        self.stage = epoch

    def __getitem__(self, index):
        return super().__getitem__(index) + (self.stage >= 30)


class Slotted:
    __slots__ = ("current_epoch",)

    def __init__(self):
        self.current_epoch = 0

    def __call__(self, index):
        return index + self.current_epoch


@slow
def test_persistence_is_withheld_from_data_that_follows_the_epoch():
    data = Subset(ConcatDataset([Curriculum(length=64, wait=0.002)]), range(64))
    loader = DataLoader(data, 8, num_workers=2, worker_init_fn=zoo.slow_start)
    advice = dlkit.tune(loader, num_workers=[2], **BRIEF)
    assert not advice.results.persistent_workers.any()
    assert "`dataset.dataset.datasets[0].set_epoch`" in said(advice)


class Trainer:
    current_epoch = property(lambda self: 0)


TRAINER = Trainer()


class Growing(zoo.Made):
    def resize(self, side):
        self.side = side


@pytest.mark.parametrize(
    ("data", "name"),
    [
        (zoo.Made(Slotted(), 64), "dataset.make.current_epoch"),
        (
            zoo.Made(functools.partial(lambda own, _: own["epoch"], {"epoch": 0}), 64),
            "dataset.make.args[0]['epoch']",
        ),
        (Growing(length=64), "dataset.resize"),
        (zoo.Made(lambda index, trainer=TRAINER: index + trainer.current_epoch, 64), "current_epoch"),
        (zoo.Made(functools.partial(lambda own, _: own["num_epochs"], {"num_epochs": 9}), 64), None),
        (type("Unused", (zoo.Made,), {"epoch": 0})(length=64), None),
    ],
)
@slow
def test_persistence_is_withheld_only_where_a_loop_can_change_the_samples(data, name):
    loader = DataLoader(data, 8, num_workers=1)
    if name:
        assert f"`{name}`" in withheld(loader, persistent_workers=True)
    else:
        assert offered(loader, persistent_workers=True).loader.persistent_workers


class Drawing(zoo.Made):
    def __init__(self, rng, draw, chance=1):
        super().__init__(wait=0.002)
        self.rng, self.draw, self.chance = rng, draw, chance

    def __getitem__(self, index):
        return super().__getitem__(index), self.draw(self.rng) if index % self.chance == 0 else 0.0


def reseed(worker):
    get_worker_info().dataset.rng = np.random.default_rng(get_worker_info().seed)


def numpy_draw(rng):
    return rng.random()


def workers_draw_apart(loader):
    one, two = (batch[1] for batch in itertools.islice(loader, 2))
    return not one.equal(two)


@pytest.mark.parametrize(
    ("data", "init", "name"),
    [
        (Drawing(np.random.default_rng(0), numpy_draw), reseed, None),
        (Drawing(random.Random(0).random, lambda draw: draw()), None, "`dataset.rng"),
        (Drawing(random.Random(0), numpy_draw, chance=4), None, "`dataset.rng`"),
        (Drawing(torch.Generator(), lambda g: torch.rand((), generator=g)), None, "`dataset.rng`"),
        (Drawing(None, lambda _: np.random.rand()), lambda _: np.random.seed(0), "NumPy's"),
    ],
)
@slow
def test_a_generator_that_would_repeat_in_every_worker_is_reseeded(data, init, name):
    offer = offered(loader := DataLoader(data, 4, worker_init_fn=init), num_workers=2)
    assert (f"same random numbers from {name or ''}" in offer.notes) == bool(name)
    assert ("def reseed" in offer.code) == bool(name)
    assert workers_draw_apart(offer.loader)
    assert workers_draw_apart(pasted(offer.code, loader=loader))


@slow
def test_the_card_the_code_and_the_settings_all_have_the_reseeding():
    data = Subset(Drawing(np.random.default_rng(0), numpy_draw), range(9999))
    advice = dlkit.tune(loader := DataLoader(data, 4), num_workers=2, **BRIEF)
    assert "same random numbers from `dataset.dataset.rng`" in said(advice)
    assert "def reseed" in str(advice)
    mended = [advice.loader(), pasted(advice.code, loader=loader), DataLoader(data, **advice.settings)]
    assert all(map(workers_draw_apart, mended))


def read_slowly(index):
    time.sleep(0.002)
    return index


class Remembering(zoo.Made):
    def __init__(self):
        super().__init__(length=2000)
        self.seen = {}

    def __getitem__(self, index):
        if index not in self.seen:
            self.seen[index] = read_slowly(index)
        return self.seen[index]


@pytest.mark.parametrize("data", [Remembering(), zoo.Made(functools.cache(read_slowly), 2000)])
def test_a_dataset_that_keeps_a_cache_keeps_zero_workers(data):
    advice = dlkit.tune(DataLoader(data, 20, shuffle=True), **QUIET)
    assert (advice.settings["num_workers"], advice.speedup) == (0, 1)
    assert "keeps a cache" in said(advice)
    assert advice.epoch_s < 2  # the first takes more than 4 s
    assert "DataLoader(" not in str(advice) + advice._repr_html_()


@slow
def test_workers_that_were_asked_for_are_compared_with_the_full_cache():
    advice = dlkit.tune(DataLoader(Remembering(), 20), num_workers=2, persistent_workers=False, **QUIET)
    assert advice.speedup < 1
    assert "lost after every epoch" in said(advice)


@slow
def test_a_small_cache_or_one_that_workers_share_rules_out_no_workers(tmp_path):
    for data in (zoo.Made(functools.lru_cache(512)(read_slowly)), zoo.ColdCache(tmp_path, 100_000)):
        advice = dlkit.tune(DataLoader(data, 8, shuffle=True), num_workers=[0, 4], **QUIET)
        assert set(advice.results.num_workers) == {0, 4}
        assert "cache" not in said(advice)


@slow
def test_a_slow_start_is_not_taken_for_a_cache():
    advice = dlkit.tune(DataLoader(zoo.SlowAtFirst(), 2, shuffle=True), num_workers=[0, 2], **QUIET)
    assert not math.isnan(advice.epoch_s)
    assert not str(advice).startswith("Partial")
    assert "cache" not in said(advice)


@slow
def test_what_you_have_is_the_loader_as_given():
    advice = dlkit.tune(DataLoader(zoo.Made(wait=0.02), 4), num_workers=4, **QUIET)
    assert advice.settings["num_workers"] == 4
    assert advice.speedup > 1.5
    assert set(advice.results.num_workers) == {0, 4}


def test_an_assumed_batch_size_is_said_and_code_never_names_other_data():
    dataset = range(5)  # noqa: F841  a variable that a careless snippet would load
    advice = dlkit.tune(range(99), num_workers=0, **BRIEF)
    assert "batch_size=1 was assumed" in said(advice)
    assert "DataLoader(YOUR_DATASET," in advice.code


@slow
def test_workers_that_shared_memory_has_no_room_for_are_explained(monkeypatch):
    monkeypatch.setattr("dlkit.process.machine.free_shared_memory", lambda: 2**20)
    data = zoo.Made(lambda index: torch.zeros(2**16), wait=0.02)
    advice = dlkit.tune(DataLoader(data, 4), **BRIEF)
    assert advice.settings["num_workers"] == 0
    assert "--shm-size" in said(advice)


def test_pinning_that_cannot_be_measured_is_kept(machine_with):
    machine_with(None)
    advice = dlkit.tune(DataLoader(range(99), 4, pin_memory=True), num_workers=0, **BRIEF)
    assert advice.settings["pin_memory"]
    assert advice.loader().pin_memory
    assert advice.training_arguments["dataloader_pin_memory"]
    assert "kept as you have it" in said(advice)
    assert "non_blocking=True" in said(advice)
    assert str(advice).startswith("Keep what you have")
