import math
import os
import signal
import time

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import dlkit
from dlkit.process.machine import usable_cores
from dlkit.timing.pace import Work
from tests import zoo
from tests.routes import both_routes, needs_fork

QUIET = {"progress": False, "device": "cpu"}


def pasted(code, **variables):
    exec(code, variables)
    return variables


@both_routes
def test_a_slow_worker_start_gets_persistent_workers_and_code_that_runs(route):
    def collate(items):
        return sorted(items)

    data = zoo.Made(int, length=64, wait=0.004)
    options = {"sampler": range(63, -1, -1), "collate_fn": collate, "worker_init_fn": zoo.slow_start}
    train_loader = DataLoader(data, 8, num_workers=2, **options)
    advice = dlkit.tune(
        train_loader, budget_s=60, num_workers=2, prefetch_factor=2, max_batches=24, **QUIET | route
    )
    assert advice.settings["persistent_workers"]
    assert advice.speedup > 1.5
    assert "persistent workers" in str(advice)
    assert advice.speedup_low < advice.speedup < advice.speedup_high
    assert advice.epoch_s > 64 * 0.004 / 2
    assert advice.training_arguments["dataloader_persistent_workers"]
    assert any("Persistent workers keep the dataset as it was" in caveat for caveat in advice.caveats)
    assert "interval" in advice._repr_html_()
    assert set(advice.results.status) == {"ok"}
    for loader in (advice.loader(), pasted(advice.code, train_loader=train_loader)["train_loader"]):
        assert (loader.collate_fn, loader.sampler) == (collate, options["sampler"])
        assert (loader.persistent_workers, loader.batch_size) == (True, 8)


@pytest.mark.slow
def test_tiny_rows_get_no_workers_and_a_pointer_to_diagnose():
    rows = TensorDataset(torch.rand(4000, 4), torch.arange(4000))
    loader = DataLoader(rows, 8, shuffle=True, num_workers=2)
    advice = dlkit.tune(
        loader,
        budget_s=60,
        num_workers=[0, 2],
        prefetch_factor=2,
        torch_threads=torch.get_num_threads(),
        max_batches=300,
        **QUIET,
    )
    assert advice.settings["num_workers"] == 0
    assert str(advice).startswith("Use no workers")
    assert "tensors in memory. Run dlkit.diagnose" in str(advice)


@pytest.mark.slow
def test_a_setting_that_repeats_the_stream_is_replaced_and_the_reason_is_given():
    loader = DataLoader(zoo.Stream(sharded=False, wait=0.002), 4, num_workers=2)
    advice = dlkit.tune(loader, budget_s=15, num_workers=[1, 2], max_batches=12, prefetch_factor=2, **QUIET)
    assert advice.settings["num_workers"] < 2
    assert math.isnan(advice.speedup)
    assert "Workers repeat one another" in " ".join(str(advice).split())


@pytest.mark.slow
def test_when_nothing_works_the_error_is_the_datasets_own():
    with pytest.raises(RuntimeError, match=r"No setting could be measured.*index 37"):
        dlkit.tune(zoo.Made(zoo.fail_at_37), batch_size=64, budget_s=10, **QUIET)


@pytest.mark.parametrize("call", [dlkit.tune, dlkit.diagnose])
@pytest.mark.parametrize("reads", [1, 1500])
def test_an_interrupt_gives_what_is_known_marked_as_partial(call, reads, tmp_path, capsys):
    kernel, log = os.getpid(), tmp_path / "reads"

    def read(index):
        with log.open("ab", buffering=0) as file:
            file.write(b".")
            if file.tell() == reads:
                os.kill(kernel, signal.SIGINT)
        return index

    answer = call(DataLoader(zoo.Made(read, wait=0.001), 8, num_workers=1), device="cpu")
    assert str(answer).startswith("Partial answer.")
    assert "Stopped early" in answer._repr_html_()
    assert "budget_s" not in str(answer)
    assert "100%" not in capsys.readouterr().err


def test_a_budget_that_fits_no_trial_gives_a_partial_answer():
    advice = dlkit.tune(range(99), batch_size=4, budget_s=1e-6, **QUIET)
    assert str(advice).startswith("Partial answer. Keep what you have")
    assert "budget_s" in advice.caveats[0]
    assert math.isnan(advice.epoch_s)


def test_a_caveat_on_the_trials_reaches_the_card(monkeypatch):
    monkeypatch.setattr("dlkit.study.study.machine_was_busy", lambda cost: True)
    advice = dlkit.tune(range(99), batch_size=4, num_workers=0, max_batches=8, **QUIET)
    assert sum("Busy machine" in caveat for caveat in advice.caveats) == 1
    assert "Busy machine" in advice._repr_html_()


@pytest.mark.slow
def test_batches_too_slow_for_any_trial_get_a_prediction_that_says_so():
    advice = dlkit.tune(DataLoader(zoo.Made(wait=0.2), 128), step=0.02, **QUIET)
    assert advice.settings["num_workers"] >= 4
    assert math.isnan(advice.speedup_low)
    assert "Still improving" in " ".join(advice.caveats)
    assert "predicted from single samples" in " ".join(advice.caveats)


@pytest.mark.slow
def test_batches_of_many_tiny_tensors_get_no_workers():
    loader = DataLoader(zoo.Made(lambda index: [index] * 128), 16, num_workers=2)
    assert dlkit.tune(loader, **QUIET).settings["num_workers"] == 0


@pytest.mark.parametrize(("step_s", "points"), [(0.001, True), (0.2, False)])
def test_the_card_points_to_diagnose_only_if_the_loop_still_waits(step_s, points):
    loader = DataLoader(zoo.Made(int, length=9999, wait=0.005), 4)
    advice = dlkit.tune(loader, step=step_s, num_workers=0, max_batches=8, **QUIET)
    assert ("dlkit.diagnose" in repr(advice)) == points
    assert ("No setting that was tried" in " ".join(repr(advice).split())) == points


@needs_fork
@pytest.mark.parametrize(("with_more_s", "tried_with_more"), [(0.0098, False), (0.005, True)])
@pytest.mark.skipif(usable_cores() < 2, reason="one core has no use for more threads")
def test_more_threads_are_tried_only_if_they_speed_the_step_up(with_more_s, tried_with_more, monkeypatch):
    def timed(function, seconds):
        """The probe finds the step quicker than trials will, so any untried thread count looks good."""
        step_s = with_more_s if torch.get_num_threads() > 1 else 0.01
        return Work(step_s, step_s) if function.__name__ == "step" else Work()

    monkeypatch.setattr("dlkit.tuning.probe._timed", timed)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        loader = DataLoader(range(9999), 4)
        advice = dlkit.tune(loader, step=lambda _: time.sleep(0.02), num_workers=0, max_batches=8, **QUIET)
    finally:
        torch.set_num_threads(threads)
    assert (advice.results["torch_threads"].max() > 1) == tried_with_more


@pytest.mark.slow
def test_a_step_too_slow_for_a_trial_of_every_setting_still_gets_an_answer():
    advice = dlkit.tune(DataLoader(zoo.Made(wait=0.001), 8, num_workers=4), step=2, **QUIET)
    assert advice.settings["num_workers"] <= 4
    assert advice.epoch_s == pytest.approx(2 * 100_000 / 8, rel=0.1)


@needs_fork
@pytest.mark.slow
def test_a_budget_that_ends_before_any_rival_is_tried_gives_a_partial_answer():
    loader = DataLoader(range(64), batch_size=8, worker_init_fn=lambda _: time.sleep(60))
    advice = dlkit.tune(loader, num_workers=2, budget_s=6, device="cpu", progress=False)
    assert advice.settings["num_workers"] == 0
    assert str(advice).startswith("Partial answer")
    assert "No setting that was tried" not in " ".join(str(advice).split())
