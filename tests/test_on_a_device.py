"""Every call on an asynchronous device, against a planted load and step."""

import itertools
import time
from functools import partial

import pytest
import torch
from torch.utils.data import DataLoader

import dlkit
from tests import zoo
from tests.device import STICKY
from tests.routes import needs_fork, one_row
from tests.watching.fake_time import clock  # noqa: F401

STEP_S = 0.1  # long beside the few milliseconds that a busy machine adds to each batch
QUICKER_S, SLOWER_S = 0.6 * STEP_S, 2 * STEP_S  # for loading
QUIET = {"progress": False, "torch_threads": 1}
LOOPS = ["never waits", "item", "blocking copy"]
slow = pytest.mark.slow


def train_step(device, loop, batch):
    batch.to(device.name, non_blocking=loop != "blocking copy")
    loss = device.work(STEP_S)
    if loop == "item":
        loss.item()


def truth(loop, load_s):
    """Return the wait fraction and the headroom without workers."""
    batch_s = load_s + STEP_S if loop == "item" else max(load_s, STEP_S)
    return 1 - STEP_S / batch_s, batch_s / STEP_S


def planted(load_s, **options):
    return DataLoader(zoo.Made(length=2000, wait=load_s), **options)


def watched(device, loop, loader, batches=30):
    device.work(0.001).item()  # as a model is on the device before the loop
    with dlkit.watch() as run:
        for batch in itertools.islice(loader, batches):
            train_step(device, loop, batch)
    return run


@pytest.mark.parametrize("load_s", [QUICKER_S, SLOWER_S])
@pytest.mark.parametrize("loop", LOOPS)
def test_watch_counts_only_the_wait_that_leaves_the_device_idle(simulated, clock, loop, load_s):  # noqa: F811
    simulated.sleep = clock.sleep
    with dlkit.watch() as run:
        simulated.work(0)
        for batch in clock.loader(200, load_s):
            train_step(simulated, loop, batch)
    clock.sleep(10)
    wait_fraction, headroom = truth(loop, load_s)
    row = run.summary.iloc[0]
    assert (row.batches, row.step_s) == (200, pytest.approx(STEP_S, rel=0.01))
    assert (row.wait_fraction, row.headroom) == pytest.approx((wait_fraction, headroom), abs=0.01)
    assert f"waited for data {wait_fraction:.0%}" in str(run)
    assert "cuda:0" in str(run)


def check_tune(loader, given, headroom):
    advice = dlkit.tune(loader, num_workers=[0, 4], persistent_workers=False, **given, **QUIET)
    assert advice.speedup == pytest.approx(headroom, rel=0.1)
    assert "still waits" not in str(advice)


def check_diagnose(loader, given, headroom):
    diagnosis = dlkit.diagnose(loader, **given, **QUIET)
    step_s = diagnosis.stages.set_index("stage").seconds["step"]
    assert diagnosis.stages.attrs["batch_s"] / step_s == pytest.approx(headroom, rel=0.1)
    assert ("no faster if loading were free" in " ".join(str(diagnosis).split())) == (headroom == 1)


def check_compare(loader, given, headroom):
    loaders = {"before": loader, "after": DataLoader(loader.dataset, num_workers=4)}
    assert dlkit.compare(loaders, repeats=2, **given).speedup[1] == pytest.approx(headroom, rel=0.1)


# Each loop is slower and quicker than its loading once. Each loop and each call is given a run once and a
# function once.
CASES = [
    ("never waits", QUICKER_S, "run", check_diagnose),
    pytest.param("item", QUICKER_S, "step", check_diagnose, marks=pytest.mark.checks),
    ("never waits", SLOWER_S, "step", check_compare),
    ("item", SLOWER_S, "run", check_compare),
    ("blocking copy", QUICKER_S, "step", check_tune),
    ("blocking copy", SLOWER_S, "run", check_tune),
]


@needs_fork
@pytest.mark.parametrize(("loop", "load_s", "source", "check_call"), CASES)
@slow
def test_every_call_agrees_with_the_truth(device, loop, load_s, source, check_call):
    wait_fraction, headroom = truth(loop, load_s)
    near, within = partial(pytest.approx, abs=0.05), partial(pytest.approx, rel=0.1)
    run = watched(device, loop, loader := planted(load_s))
    assert run.summary.wait_fraction[0] == near(wait_fraction)
    assert run.summary.headroom[0] == within(headroom)

    # Batches stay on the CPU, so that the step's own copy is the only one.
    given = {"step": run} if source == "run" else {"step": partial(train_step, device, loop), "device": "cpu"}
    row = one_row(loader, num_workers=0, **given)
    assert (row.wait_fraction, row.samples_per_s) == (near(wait_fraction), within(1 / STEP_S / headroom))
    check_call(loader, given, headroom)


@needs_fork
@slow
def test_a_step_that_was_watched_with_workers_overlaps_loading_without_them_as_it_did(device):
    for loop, rate in (("blocking copy", 1 / STEP_S), ("item", 1 / (STEP_S + QUICKER_S))):
        run = watched(device, loop, planted(QUICKER_S, num_workers=1), batches=12)
        assert one_row(run, num_workers=0).samples_per_s == pytest.approx(rate, rel=0.1)


@pytest.mark.parametrize("moved_by", ["the step", "the trial"])
@slow
def test_a_trial_that_max_batches_ends_counts_the_work_that_is_still_queued(device, moved_by):
    step = partial(train_step, device, "never waits")
    options = {"device": "cpu" if moved_by == "the step" else device.name, "max_batches": 12}
    row = one_row(planted(0), num_workers=0, step=step, **options)
    assert (row.isolation, row.samples_per_s) == ("spawn", pytest.approx(1 / STEP_S, rel=0.1))


def test_a_devices_error_is_met_in_the_users_own_code(simulated):
    def fail_and_raise():
        simulated.fail()
        raise KeyError("mine")

    def train(third_step):
        for number, _ in enumerate(DataLoader(range(9))):
            (third_step if number == 2 else partial(simulated.work, 0.001))()

    simulated.work(0)
    with pytest.raises(KeyError, match="mine"), dlkit.watch() as run:
        train(fail_and_raise)
    assert run.summary.batches[0] == 3
    simulated.fails_at = None
    with pytest.raises(RuntimeError, match=STICKY) as error, dlkit.watch():
        train(lambda: (simulated.fail(), time.sleep(0.01)))
    assert [each.name for each in error.traceback][-3:] == ["work", "launch", "check"]


def test_on_windows_each_event_is_sent_on_at_once(simulated, monkeypatch):
    queries = []
    monkeypatch.setattr("dlkit.timing.device.BATCHES_COMMANDS", True)
    monkeypatch.setattr(type(simulated.stream), "query", lambda stream: queries.append(stream))
    watched(simulated, "never waits", DataLoader(range(3)))
    assert sum(each is simulated.stream for each in queries) >= 6


class OnTheDevice(zoo.Made):
    def __init__(self, device):
        super().__init__(length=200)
        self.device = device

    def __getitem__(self, index):
        return self.device.work(0.001).item()


@needs_fork
def test_watched_data_that_uses_the_device_is_measured_in_a_process_that_can(device):
    run = watched(device, "item", DataLoader(OnTheDevice(device)), batches=5)
    row = one_row(run, num_workers=0, max_batches=8)
    assert (row.status, row.isolation) == ("ok", "spawn")


class HoldingAModel:
    """Like a collator whose model runs in mixed precision, it cannot be pickled and needs no device."""

    def __call__(self, samples):
        return torch.stack(samples)

    def __reduce__(self):
        raise TypeError("Cannot pickle a prepared model with automatic mixed precision")


@needs_fork
def test_a_collator_that_cannot_be_copied_is_measured_from_a_run(device):
    loader = planted(0, collate_fn=HoldingAModel())
    with pytest.raises(TypeError, match=r"collate_fn \(a HoldingAModel\)(.|\n)*with dlkit.watch\(\) as run"):
        dlkit.sweep(loader, **QUIET)
    assert one_row(watched(device, "item", loader, batches=5), num_workers=1, max_batches=8).status == "ok"


class Noisy(OnTheDevice):
    def __getitem__(self, index):
        time.sleep(0.002)
        return self.device.random()


def test_what_is_drawn_on_the_device_is_not_cached(device):
    data = dlkit.cached(Noisy(device))
    assert len({data[0] for _ in range(5)}) == 5


@slow
@pytest.mark.checks
def test_a_line_that_draws_on_the_device_is_listed_as_random(device):
    lines = dlkit.diagnose(DataLoader(Noisy(device)), **QUIET).lines
    assert lines.set_index("source").varies["return self.device.random()"] == "randomly"


def test_a_trial_in_the_kernel_leaves_the_devices_generator_as_it_was(device):
    device.random()
    before = torch.cuda.default_generators[0].get_state()
    one_row(Noisy(device), num_workers=0, batch_size=1, max_batches=5, isolation="none")
    assert torch.cuda.default_generators[0].get_state().equal(before)


@needs_fork
@slow
@pytest.mark.checks
def test_forked_workers_are_diagnosed_beside_a_step_that_holds_the_device(device):
    step = partial(lambda weights, batch: device.work(0.001), Weights(device))
    stages = dlkit.diagnose(planted(0, num_workers=1), step=step, **QUIET).stages
    assert stages.set_index("stage").seconds["handover"] > 0


class Weights:
    """Like a model's, they start the device in the process that unpickles them."""

    def __init__(self, device):
        self.device = device
        device.work(0.001).item()

    def __reduce__(self):
        return Weights, (self.device,)


@needs_fork
@slow
def test_workers_that_your_process_could_not_fork_do_not_work_in_a_trial_either(device):
    run = watched(device, "item", DataLoader(OnTheDevice(device)), batches=5)
    notes = dlkit.sweep(run, num_workers=[1, 2, 3], max_batches=8, **QUIET).note
    assert notes.str.contains("a fork cannot").all(), list(notes)
