import math
import os
import threading
import time

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import ConcatDataset, DataLoader, Subset, get_worker_info

import dlkit
from dlkit.rehearsal import recipes
from dlkit.rehearsal.code import header
from tests import zoo
from tests.routes import both_routes, needs_fork

OPTIONS = {"progress": False, "device": "cpu", "torch_threads": 1}
slow = pytest.mark.slow


def paste(row, **names):
    code = row.advice.partition("\n\n")[2]
    assert code, row.advice
    for _ in range(2):
        exec(code, names)
    return names


def checks(found):
    return found.findings.set_index("check")


def every_check(found):
    """The checks that found something, once it is sure that all of them ran."""
    assert not any(words in str(found) for words in ("Left out", "Partial answer"))
    return set(found.findings.check)


def sentence(index):
    return torch.full((4 + 200 * (index % 16 == 0) + index % 7,), index + 1)


def pad(samples):
    return pad_sequence(samples, batch_first=True)


@both_routes
@pytest.mark.checks("padding")
def test_bucketed_batches_are_tried_and_the_pasted_loader_has_every_sample(route):
    loader = DataLoader(zoo.Made(sentence, 1000), 32, shuffle=True, collate_fn=pad)
    found = dlkit.diagnose(loader, step=lambda ids: time.sleep(1e-4 * ids.shape[1]), **OPTIONS | route)
    row = checks(found).loc["padding"]
    assert row.gain > 2
    assert "changes training" in row.advice
    assert "in pad, test_causes.py line" in row.evidence
    batches = list(paste(row, loader=loader)["loader"])
    assert sorted(torch.cat([batch[:, 0] for batch in batches]).tolist()) == list(range(1, 1001))
    assert sum(batch.numel() for batch in batches) < sum(batch.numel() for batch in loader) / 4


@slow
@pytest.mark.parametrize("left", [False, True])
@pytest.mark.checks("padding")
def test_padding_to_a_fixed_length_gets_a_bound(left):
    def fixed(index):
        ids = sentence(index)
        return torch.nn.functional.pad(ids, (256 - len(ids), 0) if left else (0, 256 - len(ids)), value=-1)

    row = checks(dlkit.diagnose(zoo.Made(fixed, 1000), batch_size=32, num_workers=0, step=0.01, **OPTIONS))
    assert math.isnan(row.gain["padding"])
    assert "bound" in row.advice["padding"]


@pytest.mark.checks("hidden_batched_fetch")
@slow
def test_a_batched_fetch_is_found_through_nested_wrappers_which_stay_as_they_were():
    joined = ConcatDataset([zoo.Batched(length=50), Subset(zoo.Batched(), range(100, 150))])
    loader = DataLoader(Subset(joined, range(99, -1, -1)), 8)
    found = dlkit.diagnose(loader, **OPTIONS)
    row = checks(found).loc["hidden_batched_fetch"]
    assert row.gain > 2
    for faster in (paste(row, loader=loader)["loader"], found.loader()):
        assert torch.cat(list(faster)).tolist() == [*range(149, 99, -1), *range(49, -1, -1)]
        assert faster.dataset is not loader.dataset
    assert not hasattr(joined, "__getitems__")


@slow
@needs_fork
@pytest.mark.checks("hidden_batched_fetch")
def test_a_remedy_whose_first_trial_meets_a_slow_worker_is_still_named(tmp_path):
    first_worker = tmp_path / "first worker"

    class Erratic(zoo.Batched):
        def __getitems__(self, indices):
            if len(indices) > 2 and get_worker_info():
                if not first_worker.exists():
                    first_worker.write_text(str(os.getpid()))
                if first_worker.read_text() == str(os.getpid()):
                    time.sleep(0.012 * len(indices))
            return super().__getitems__(indices)

    loader = DataLoader(ConcatDataset([Erratic()]), 8, num_workers=1)
    assert checks(dlkit.diagnose(loader, **OPTIONS)).gain["hidden_batched_fetch"] > 2
    assert first_worker.exists()


@slow
@pytest.mark.checks("hidden_batched_fetch")
def test_a_remedys_gain_is_that_of_the_whole_epoch_and_not_of_its_cheap_start():
    class Growing(zoo.Made):
        def __getitem__(self, index):
            return self.__getitems__([index])[0]

        def __getitems__(self, indices):
            time.sleep(0.004 + 0.006 * sum(indices) / len(self))
            return indices

    found = dlkit.diagnose(DataLoader(ConcatDataset([Growing()]), 8), **OPTIONS)
    assert 1.3 < checks(found).gain["hidden_batched_fetch"] < 3.5  # it is 2, and 8 at the start


@slow
@pytest.mark.checks("slow_samples")
def test_the_stages_are_those_of_the_whole_epoch_and_a_slow_half_is_no_few_samples():
    data = zoo.Made(lambda index: time.sleep(0.05 if index >= 1000 else 0.0002) or index, 2000)
    found = dlkit.diagnose(DataLoader(data, 8), step=0.025, **OPTIONS)
    assert found.bottleneck == "fetch"
    assert found.stages.seconds.sum() == pytest.approx(found.stages.attrs["batch_s"], rel=0.2)
    assert "slow_samples" not in every_check(found)


@slow
@pytest.mark.checks("slow_samples")
def test_a_slow_sample_is_named_in_an_epoch_whose_cost_varies():
    waits = [0.001] * 1000 + [0.01] * 1000
    waits[17] = 1.0
    found = dlkit.diagnose(DataLoader(zoo.Made(lambda at: time.sleep(waits[at]) or at, 2000), 8), **OPTIONS)
    assert found.findings.set_index("check").evidence["slow_samples"].endswith(": 17.")


@slow
@pytest.mark.checks("small_tensors")
def test_many_small_tensors_get_words_and_a_bound_as_the_step_must_change():
    loader = DataLoader(zoo.Made(lambda index: {"ids": [index] * 100}, 4000), 16, num_workers=1)
    row = dlkit.diagnose(loader, step=lambda batch: torch.stack(batch["ids"]), **OPTIONS).findings.iloc[0]
    assert (row.check, math.isnan(row.gain)) == ("small_tensors", True)
    assert "bound" in row.advice
    assert "\n" not in row.advice


@slow
@pytest.mark.checks("oversized_storage")
@pytest.mark.usefixtures("remedies_win")
def test_the_handover_of_a_view_counts_all_that_is_sent():
    data = zoo.Made(lambda index: torch.empty(2**23)[:16], 24)
    found = dlkit.diagnose(data, batch_size=None, num_workers=1, **OPTIONS)
    assert (found.bottleneck, found.findings.check[0]) == ("handover", "oversized_storage")


@slow
@pytest.mark.checks("oversized_storage")
def test_a_view_that_is_costly_to_send_is_named_even_if_cloning_gains_nothing():
    def slow_on_clones(batch):
        time.sleep(0.3 * (batch.untyped_storage().nbytes() < 2**20))

    data = zoo.Made(lambda index: torch.empty(2**23)[:16], 24)
    found = dlkit.diagnose(data, batch_size=None, num_workers=1, step=slow_on_clones, **OPTIONS)
    row = checks(found).loc["oversized_storage"]
    assert row.gain <= 1
    assert "before the large tensor is made" in row.advice
    assert "\n" not in row.advice  # code that did not win is not shown


@slow
@pytest.mark.checks("oversized_storage")
def test_a_view_that_is_cheap_to_send_is_not_named():
    data = zoo.Made(lambda index: torch.empty(2**18 + 16)[:16], 24, wait=0.25)
    found = dlkit.diagnose(data, batch_size=None, num_workers=1, **OPTIONS)
    assert found.bottleneck == "fetch"
    assert "oversized_storage" not in every_check(found)


@slow
@pytest.mark.parametrize(
    ("suffix", "use", "expected"),
    [("jpg", "resize", "tried"), ("png", "resize", "bound"), ("jpg", "crop", None)],
)
@pytest.mark.checks("oversized_images")
@pytest.mark.usefixtures("remedies_win")
def test_only_images_that_are_shrunk_are_oversized(tmp_path, suffix, use, expected):
    Image.effect_noise((1600, 1200), 5).convert("RGB").save(file := tmp_path / f"a.{suffix}")
    how = {"resize": (64, 64), "crop": (0, 0, 64, 64)}[use]
    data = zoo.Made(lambda index: np.array(getattr(Image.open(file), use)(how)), 100)
    found = checks(dlkit.diagnose(data, batch_size=2, num_workers=0, **OPTIONS))
    advice = found.advice.get("oversized_images")
    assert (advice and ("bound" if "bound" in advice else "tried")) == expected


class SharedEpoch(zoo.Made):
    def __init__(self):
        super().__init__(length=200)
        self.now = torch.zeros(()).share_memory_()

    def set_epoch(self, epoch):
        self.now.fill_(epoch)

    def __getitem__(self, index):
        return index + self.now


class UnusedEpoch(zoo.Made):
    epoch = 0


@slow
@pytest.mark.parametrize("data", [SharedEpoch(), UnusedEpoch(length=200)], ids=["shared", "unused"])
@pytest.mark.checks("lost_in_workers")
def test_an_epoch_that_workers_see_or_do_not_need_is_not_frozen(data):
    loader = DataLoader(data, 8, num_workers=1, persistent_workers=True)
    assert every_check(dlkit.diagnose(loader, step=0.01, **OPTIONS)) <= {"slow_code", "slow_library"}


@slow
@pytest.mark.checks("lost_in_workers")
def test_one_worker_that_restarts_repeats_its_draws_until_it_is_reseeded():
    data = zoo.OwnGenerator(chance=0.25)
    data.length = 64
    loader = DataLoader(data, 64, num_workers=1)
    row = checks(dlkit.diagnose(loader, **OPTIONS)).loc["same_augmentations"]
    assert row.evidence.startswith("In every epoch")
    mended = paste(row, loader=loader)["loader"]
    assert next(iter(loader))[0].equal(next(iter(loader))[0])
    assert not next(iter(mended))[0].equal(next(iter(mended))[0])


def test_a_slow_step_is_the_verdict_however_it_varies_and_loading_is_let_be():
    calls = []

    def step(batch):
        calls.append(None)
        time.sleep(0.06 if batch.sum() > 300 else 0.02)  # the first batches, which are replayed, are quicker

    data = torch.arange(4000.0)
    found = dlkit.diagnose(DataLoader(data, 8), step=step, repeats=2, **OPTIONS)
    assert (found.bottleneck, found.findings.empty) == ("step", True)
    assert "no faster if loading were free" in " ".join(str(found).split())
    assert not any(word in str(found) for word in ("Costliest", "use repeats"))


@slow
@pytest.mark.checks
def test_hotspots_add_up_to_their_stage_and_leave_out_other_threads():
    def elsewhere():
        for _ in range(3):
            time.sleep(0.0001)

    def inner():
        return sum(abs(number) for number in range(3000))

    def make(index):
        threading.Thread(target=elsewhere).start()
        return np.mean([inner()])

    found = dlkit.diagnose(zoo.Made(make, 2000), batch_size=8, num_workers=0, **OPTIONS)
    fetch = found.hotspots[found.hotspots.stage == "fetch"]
    whole = found.stages.set_index("stage").seconds["fetch"]
    assert fetch.own_s.sum() > 0.9 * whole
    assert fetch.calls[fetch.function.str.endswith("inner")].tolist() == [8]
    assert not fetch.function.str.contains("elsewhere").any()


@pytest.mark.parametrize("count", [0, 5, 64, 70])
def test_groups_hold_each_index_once_and_only_the_last_is_short(count):
    order = list(recipes.Grouped(range(count), 8, key=lambda index: -index))
    assert sorted(order) == list(range(count))
    assert all(max(order[at : at + 8]) - min(order[at : at + 8]) < 8 for at in range(0, count, 8))


@pytest.mark.parametrize(
    "name",
    [name for name, each in vars(recipes).items() if getattr(each, "__module__", "") == recipes.__name__],
)
def test_every_recipe_brings_all_that_it_uses(name):
    exec(code := f"{header(name, {})}\nown = {name}", names := {})
    functions = vars(names["own"]).values() if isinstance(names["own"], type) else [names["own"]]
    used = {each for function in functions if callable(function) for each in function.__code__.co_names}
    assert used & set(vars(recipes)) - {"copy"} <= set(names), code
    assert "->" not in code


@slow
@pytest.mark.checks("lost_cache")
def test_a_slow_start_is_not_taken_for_a_lost_cache():
    loader = DataLoader(Subset(zoo.SlowAtFirst(), range(400)), 8, num_workers=1)
    assert "lost_cache" not in every_check(dlkit.diagnose(loader, **OPTIONS))
