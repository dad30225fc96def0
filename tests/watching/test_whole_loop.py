"""The headline is about all the time in the block, and what has not ended is part of it."""

import contextlib
import multiprocessing
import pickle
import threading
import time

import cloudpickle
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

import dlkit
from tests import zoo
from tests.routes import needs_fork, one_row, until

QUIET = {"progress": False, "device": "cpu"}


def said(card):
    return " ".join(str(card).split())


def test_checkpoints_between_epochs_are_pauses_that_dilute_the_headroom(clock):
    with dlkit.watch() as run:
        for _ in range(3):
            clock.train(clock.loader(10, 0.1), 0.03)
            clock.sleep(3)
    assert "could be 1.3 times as fast" in said(run)
    assert "took 70% of the time. The longest took 3 s" in said(run)
    assert run.summary.headroom[0] == pytest.approx(13 / 3)
    pauses = [shape for shape in dlkit.plot.timeline(run).layout.shapes if shape.name == "Pause"]
    assert sorted(shape.x0 for shape in pauses) == pytest.approx([1.3, 5.6, 9.9])
    assert said(pickle.loads(cloudpickle.dumps(run))) == said(run)


@pytest.fixture
def two_loaders(clock):
    training, validation = clock.loader(100, 0.001), clock.loader(20, 0.093)

    def validate():
        clock.train(validation, 0.007)

    with dlkit.watch() as run:
        for _ in range(2):
            clock.train(training, 0.03)
            validate()
    return run


def test_each_costly_loader_is_named_with_the_call_that_looks_at_it(two_loaders):
    assert two_loaders.summary.loader.tolist() == ["Made", "validation (Made)"]
    assert "waited for data 38% of the time, and could be 1.62 times" in said(two_loaders)
    assert "took 36% of the time. Look at it with `dlkit.diagnose(run.only('validation (Made)'))`" in said(
        two_loaders
    )
    assert "Pass this run" not in said(two_loaders)


def test_one_loaders_run_goes_wherever_a_run_does(two_loaders, tmp_path):
    only = two_loaders.only("validation (Made)")
    assert (only.summary.batches.tolist(), len(only.batches)) == ([40], 40)
    assert "waited for validation (Made) 36% of the time" in said(only)
    assert "40 batches" in str(dlkit.plot.timeline(only).layout)
    dlkit.report(only, tmp_path / "r.html")
    with pytest.raises(ValueError, match=r"no loader named 'val'.*'validation \(Made\)'"):
        two_loaders.only("val")


@needs_fork
@pytest.mark.slow
def test_advice_says_what_its_gain_is_worth_to_the_whole_loop():
    loader = DataLoader(zoo.Made(length=50, wait=0.04))
    with dlkit.watch() as run:
        for _ in loader:
            time.sleep(0.015)
        time.sleep(run.summary.batches[0] * run.summary.step_s[0] * run.summary.headroom[0])
    advice = dlkit.tune(pickle.loads(pickle.dumps(run)).only("Made"), num_workers=[0, 4], **QUIET)
    whole = float(said(advice).partition("Whole loop ")[2].partition("x")[0])
    assert whole == pytest.approx(1 / (0.5 + 0.5 / advice.speedup), rel=0.05)


@needs_fork
@pytest.mark.slow
def test_restarts_count_as_often_as_the_loop_made_them():
    loader = DataLoader(zoo.Made(), 4, num_workers=1, worker_init_fn=lambda _: time.sleep(0.1))
    with dlkit.watch() as run:
        for _ in range(6):
            next(iter(loader))
    row = one_row(run, num_workers=1)
    assert 0.1 < row.epoch_s < 1  # and not the time for 25,000 batches
    assert dlkit.tune(run, num_workers=[0, 1], **QUIET).speedup > 5


def interrupt_after(clock, seconds):
    clock.sleep(seconds)
    raise KeyboardInterrupt


@pytest.mark.parametrize("form", ["block", "caught inside", "iterable"])
@pytest.mark.parametrize(("where", "batch"), [("data", 7), ("data", 0), ("loop", 7), ("loop", 0)])
def test_what_an_interrupt_cut_short_is_a_stall(clock, where, batch, form):
    def read(index):
        clock.sleep(0.001)
        return interrupt_after(clock, 15) if (where, index) == ("data", 2 * batch + 1) else index

    def train(batches):
        for number, _ in enumerate(batches):
            interrupt_after(clock, 15) if (where, number) == ("loop", batch) else clock.sleep(0.05)

    loader, caught = DataLoader(zoo.Made(read, 100), 2), contextlib.suppress(KeyboardInterrupt)
    if form == "block":
        with caught, dlkit.watch() as run:
            train(loader)
    elif form == "caught inside":
        with dlkit.watch() as run, caught:
            train(loader)
    else:
        with caught:
            train(run := dlkit.watch(loader))
    (stall,) = run.stalls.itertuples()
    assert (stall.cause, stall.batch, stall.seconds) == (where, batch, pytest.approx(15, abs=0.01))
    assert stall.indices == (None if form == "iterable" else [2 * batch, 2 * batch + 1])
    assert (run.summary.wait_fraction[0] > 0.97) == (where == "data")
    assert said(run).startswith("The loop was stuck for 15 s")
    assert run.summary.batches[0] == len(run.batches) == batch + (where == "loop")
    dlkit.plot.timeline(run)


@pytest.mark.parametrize(("where", "batch"), [("data", 3), ("data", 0), ("loop", 3)])
def test_another_thread_sees_a_stall_while_it_lasts(clock, where, batch):
    stuck, free = threading.Event(), threading.Event()

    def pause(place):
        clock.sleep(0.01)
        if place == (where, batch):
            stuck.set()
            free.wait()

    def train():
        with run:
            for index in DataLoader(zoo.Made(lambda index: pause(("data", index)) or index, 9)):
                pause(("loop", int(index)))

    run = dlkit.watch()
    (thread := threading.Thread(target=train)).start()
    until(stuck.is_set)
    for seconds in (5, 10):
        clock.sleep(5)
        (stall,) = run.stalls.itertuples()
        assert (stall.cause, stall.indices, stall.seconds) == (
            where,
            [batch],
            pytest.approx(seconds, abs=0.1),
        )
        assert "without" in said(run)
    free.set()
    thread.join()
    assert (len(run.stalls), "without" in said(run)) == (1, False)
    assert (run.summary.batches * run.summary.step_s * run.summary.headroom)[0] == pytest.approx(10.18)


@pytest.mark.parametrize("told", [False, True])
def test_a_shuffle_that_never_changes_is_pointed_out(told):
    loader = DataLoader(range(64), 8, sampler=DistributedSampler(range(64), 2, 0))
    with dlkit.watch() as run:
        next(iter(loader))
        for epoch in range(2):
            loader.sampler.set_epoch(epoch if told else 0)
            list(loader)
    assert ("Every epoch had the same order" in said(run)) == (not told)


def train_for_a_moment():
    began = time.process_time()
    while time.process_time() - began < 0.3:
        list(DataLoader(range(9)))


@needs_fork
def test_training_in_other_processes_is_given_as_the_reason():
    with dlkit.watch() as run:
        (child := multiprocessing.get_context("fork").Process(target=train_for_a_moment)).start()
        child.join()
    assert "Other processes did work in this block" in said(run)


def test_a_run_inside_itself_counts_each_batch_once(clock):
    loader = clock.loader(10, 0.01)
    with dlkit.watch(loader) as run:
        with run:
            clock.train(loader, 0.02)
        for _ in run:
            clock.sleep(0.02)
        for _ in zip(range(2), run, strict=False):
            clock.train(run, 0.02)
    assert run.summary.batches.tolist() == [42]
    assert run.batches.step_s.min() >= 0
    assert run.batches.step_s.sum() == pytest.approx(0.8)


def test_a_sampler_of_slices_counts_their_rows():
    slices = [slice(start, start + 8) for start in range(0, 60, 8)]
    loader = DataLoader(torch.arange(60), batch_size=None, sampler=slices)
    with dlkit.watch() as run:
        list(loader)
    assert run.summary.samples[0] == dlkit.benchmark(loader).num_examples == 60


@needs_fork
def test_a_watched_loader_pickles_while_its_workers_run():
    run = dlkit.watch(DataLoader(range(9), num_workers=1, persistent_workers=True))
    list(run)
    assert pickle.loads(pickle.dumps(run)).summary.equals(run.summary)


def test_a_new_iterator_for_each_step_keeps_its_steps(clock):
    loader = clock.loader(100, 0.03)
    with dlkit.watch() as run:
        for _ in range(20):
            next(iter(loader))
            clock.sleep(0.05)
    assert run.summary.step_s[0] == pytest.approx(0.05, rel=0.06)
    assert "Make the iterator once" in said(run)


def test_a_checkpoint_after_some_steps_of_a_kept_iterator_is_a_pause(clock):
    def train(loader):
        batches = iter(loader)
        for _ in range(8):
            next(batches)
            clock.sleep(0.01)
        clock.sleep(1.5)

    with dlkit.watch() as run:
        train(clock.loader(100, 0.01))
    assert (run.summary.step_s[0], len(run.stalls)) == (pytest.approx(0.01), 0)


@needs_fork
@pytest.mark.slow
def test_workers_do_not_persist_in_a_loop_that_makes_its_loader_anew():
    data = zoo.Made(length=24, wait=0.004)
    with dlkit.watch() as run:
        for _ in range(3):
            list(DataLoader(data, 4, sampler=DistributedSampler(data, 1, 0)))
    assert "Every epoch had the same order" in said(run)
    advice = dlkit.tune(run, num_workers=2, **QUIET)
    assert not advice.results.persistent_workers.any()
    assert "makes a new loader for each epoch" in said(advice)


def test_loaders_of_one_class_are_told_apart(monkeypatch):
    monkeypatch.setitem(globals(), "loaders", {"val": DataLoader(range(4))})
    with dlkit.watch() as run:
        for loader in (DataLoader(range(4), shuffle=True), DataLoader(range(5))):
            list(loader)
        list(globals()["loaders"]["val"])
    assert set(run.summary.loader) == {"range", "range (in order)", "loaders[val]"}
    with pytest.raises(TypeError, match="dict of loaders"):
        dlkit.watch(globals()["loaders"])
