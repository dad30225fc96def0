"""Loaders compared as they stand, by real trials."""

import time

import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler

import dlkit
from tests import zoo
from tests.routes import needs_fork

QUICK = {"repeats": 2, "device": "cpu"}


class Waiting:
    def __init__(self, seconds, length=10**6):
        self.seconds, self.length = seconds, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        time.sleep(self.seconds)
        return index


class Endless(IterableDataset):
    def __iter__(self):
        return iter(int, 1)


@needs_fork
def test_the_gain_is_that_of_the_whole_loop_however_long_the_epoch():
    trained = []

    def step(batch):
        trained.append(batch)
        time.sleep(0.05)

    loaders = {"before": DataLoader(Waiting(0.025), 4), "after": DataLoader(Waiting(0), 4)}
    found = dlkit.compare(loaders, step=step, **QUICK)
    assert found["verdict"].tolist() == ["baseline", "faster"]
    assert 1.5 < found["speedup"][1] < 6  # loading alone gains a thousand times
    assert found["seconds"][1] >= 0.05 * 10**6 / 4
    assert list(found.columns.drop("same_output")) == list(
        dlkit.compare({"a": lambda: [1]}, repeats=1).columns
    )
    assert not trained


@pytest.mark.slow
def test_a_tensor_loader_and_a_watched_step_take_part_and_a_shorter_epoch_is_pointed_out():
    with dlkit.watch() as run:
        for _ in DataLoader(range(20)):
            time.sleep(0.005)
    rows = torch.zeros(4000, 2)
    loaders = {"torch": DataLoader(rows, 8), "tensors": dlkit.TensorDataLoader(rows[:1000], 8)}
    found = dlkit.compare(loaders, step=run, **QUICK)
    assert found["seconds"][1] > 125 * 0.004
    assert "about 1,000 samples, the baseline's 4,000" in found["note"][1]


@needs_fork
def test_a_light_loaders_samples_are_counted_whatever_the_shape_of_its_batches():
    def time_major(samples):
        return torch.zeros(50, len(samples))

    loaders = {
        "torch": DataLoader(range(100), 8, collate_fn=time_major),
        "light": dlkit.LightDataLoader(range(70), 8, collate_fn=time_major),
    }
    found = dlkit.compare(loaders, repeats=1, device="cpu")
    assert "about 70 samples, the baseline's 100" in found["note"][1]


@needs_fork
@pytest.mark.slow
def test_a_plain_gain_ends_the_comparison_early():
    loaders = {"before": DataLoader(Waiting(0.005), 4), "after": DataLoader(Waiting(0), 4)}
    found = dlkit.compare(loaders, step=0.005, device="cpu", budget_s=600, repeats=50)
    assert found["verdict"][1] == "faster"
    assert len(found["times"][1]) < 10


@needs_fork
def test_loaders_of_one_dataset_keep_their_own_settings_and_collate_functions():
    def slowly(samples):
        time.sleep(0.15)
        return samples

    data = Waiting(0.015)
    loaders = {
        "before": DataLoader(data, 4),
        "workers": DataLoader(data, 4, num_workers=2),
        "collating": DataLoader(data, 4, collate_fn=slowly),
    }
    found = dlkit.compare(loaders, **QUICK)
    assert found["speedup"][2] < 0.5 < 1.3 < found["speedup"][1]
    assert found["same_output"].tolist() == [True, True, False]


@pytest.mark.slow
def test_loaders_with_other_samples_or_another_split_do_not_have_the_same_output():
    def loader(make=float, indices=range(400)):
        return DataLoader(zoo.Made(make, 800), 4, sampler=SubsetRandomSampler(indices))

    fast = dlkit.TensorDataLoader(torch.arange(400.0), 4)
    loaders = {"a": loader(), "b": loader(), "c": loader(abs), "d": loader(indices=range(1, 401)), "e": fast}
    assert dlkit.compare(loaders, **QUICK)["same_output"].tolist() == [True, True, False, False, pd.NA]


@pytest.mark.slow
def test_a_replayed_step_gives_no_verdict_on_batches_of_another_shape(tmp_path):
    with dlkit.watch() as run:
        for _ in DataLoader(range(20)):
            time.sleep(0.005)
    widths = {"padded": 64, "also padded": 64, "trimmed": 30}
    loaders = {name: DataLoader(torch.zeros(4000, width), 8) for name, width in widths.items()}
    found = dlkit.compare(loaders, step=run, repeats=1, device="cpu")
    assert found["verdict"].isna().tolist() == found["speedup"].isna().tolist() == [False, False, True]
    assert "0.469 times as many values" in found["note"][2]
    dlkit.report(found, tmp_path / "report.html")
    assert ">no verdict<" in (tmp_path / "report.html").read_text("utf-8")


def test_a_loader_that_fails_is_a_row_and_streams_are_timed_by_the_sample():
    loaders = {"endless": DataLoader(Endless(), 4), "broken": DataLoader([None] * 9, 4)}
    with pytest.warns(UserWarning, match="'broken' failed"):
        found = dlkit.compare(loaders, budget_s=0.1, device="cpu")
    assert "for one sample" in found["note"][0]
    assert [len(times) for times in found["times"]] == [1, 0]


@pytest.mark.parametrize(
    ("others", "options", "words"),
    [({}, {"num_workers": [1]}, "num_workers does not apply"), ({"b": list}, {}, "DataLoaders only")],
)
def test_bad_input_is_refused(others, options, words):
    with pytest.raises(TypeError, match=words):
        dlkit.compare({"a": DataLoader([1]), **others}, **options)


def test_among_functions_step_is_an_axis():
    found = dlkit.compare({"a": lambda step: range(0, 9, step)}, step=[1, 2], repeats=1)
    assert found["step"].tolist() == [1, 2]
