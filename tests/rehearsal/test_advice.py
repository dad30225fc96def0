"""Advice keeps the data, and its code is what ran."""

import collections
import multiprocessing
import random
import time
from functools import partial

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils import data as tud
from torch.utils.data import DataLoader

import dlkit
from dlkit.rehearsal import judging
from tests import zoo
from tests.rehearsal.offers import offered, pasted, points_to_the_loader, withheld
from tests.routes import both_routes, needs_fork, one_row

QUIET = {"progress": False, "device": "cpu", "torch_threads": 1}
BRIEF = QUIET | {"max_batches": 8}
slow = pytest.mark.slow
remedies_win = pytest.mark.usefixtures("remedies_win")
pytestmark = needs_fork


def code_of(diagnosis, check):
    return diagnosis.findings.set_index("check").advice[check].partition("\n\n")[2]


@both_routes
@pytest.mark.checks("in_memory")
@slow
@remedies_win
def test_tensors_in_a_file_survive_a_step_that_works_in_place(route, tmp_path):
    rows = np.memmap(tmp_path / "rows", "float32", "w+", shape=(4000, 4))
    rows[:] = 1
    loader = DataLoader(tud.TensorDataset(torch.from_numpy(rows)), 8)

    def step(batch):
        batch[0].div_(255)

    dlkit.tune(loader, step=step, num_workers=0, **BRIEF | route)
    found = dlkit.diagnose(loader, step=step, **QUIET | route)
    for fast in (found.loader(), pasted(code_of(found, "in_memory"), loader=loader)):
        assert type(fast) is dlkit.TensorDataLoader
        for batch in fast:
            step(batch)
    assert (rows == 1).all()


@slow
@pytest.mark.checks("in_memory")
@remedies_win
def test_the_tensor_loader_keeps_a_split_and_the_users_generator():
    generator = torch.Generator().manual_seed(0)
    split = tud.Subset(tud.TensorDataset(torch.arange(8000)), range(0, 8000, 2))
    loader = DataLoader(split, 7, shuffle=True, drop_last=True, generator=generator)
    fast = pasted(code_of(dlkit.diagnose(loader, **QUIET), "in_memory"), loader=loader)
    rows = torch.cat([batch for (batch,) in fast]).tolist()
    assert (len(set(rows)), {row % 2 for row in rows}) == (3997, {0})
    assert (fast.generator, len(fast.dataset)) == (generator, 4000)


class Cleaning(tud.TensorDataset):
    def __getitem__(self, index):
        return torch.nan_to_num(self.tensors[0][index])


@pytest.mark.checks("in_memory")
@remedies_win
def test_no_remedy_goes_round_the_users_getitem():
    rows = torch.ones(20_000, 4)
    rows[::500] = torch.nan
    found = dlkit.diagnose(DataLoader(Cleaning(rows), 64), **QUIET)
    assert "TensorDataLoader" not in str(found)
    assert not torch.cat(list(found.loader())).isnan().any()


class Normalising(zoo.Made):
    def __init__(self):
        self.x, self.length = np.full((400, 4), 255.0), 400

    def __getitem__(self, index):
        row = self.x[index]
        row -= 127
        return row / 74


class Rebinding(Normalising):
    def __getitem__(self, index):
        self.x[index] = self.x[index] / 74
        return self.x[index].copy()


@slow
def test_workers_that_restart_are_kept_for_a_dataset_that_edits_itself():
    advice = dlkit.tune(DataLoader(Normalising(), 8, num_workers=2), num_workers=[0, 2], **BRIEF)
    assert (advice.settings["num_workers"], advice.settings["persistent_workers"]) == (2, False)
    assert any(each.startswith("Withheld: no workers") for each in advice.caveats)


@pytest.mark.parametrize(
    ("data", "line"), [(Normalising, "row -= 127"), pytest.param(Rebinding, "self.x[index] =", marks=slow)]
)
@slow
@pytest.mark.checks("edits_its_data")
def test_the_line_that_edits_the_data_is_named(data, line):
    found = dlkit.diagnose(DataLoader(own := data(), 8, num_workers=2), step=0.01, **QUIET)
    assert f"`{line}" in found.findings.set_index("check").evidence["edits_its_data"]
    assert (own.x == 255).all()


class SharedEpoch(zoo.Made):
    def __init__(self, epoch):
        super().__init__(length=64, wait=0.001)
        self.now = epoch

    def set_epoch(self, epoch):
        self.now.value = epoch

    def __getitem__(self, index):
        return super().__getitem__(index) + self.now.value


@slow
def test_an_epoch_in_shared_memory_is_left_as_it_was_and_allows_persistence():
    data = SharedEpoch(multiprocessing.Value("i", 3))
    assert offered(DataLoader(data, 8, num_workers=1), persistent_workers=True).loader.persistent_workers
    assert data.now.value == 3


@slow
@pytest.mark.checks("lost_in_workers")
def test_an_epoch_in_a_manager_is_never_set():
    with multiprocessing.Manager() as manager:
        data = SharedEpoch(manager.Value("i", 3))
        dlkit.diagnose(DataLoader(data, 8, num_workers=1, persistent_workers=True), step=0.02, **QUIET)
        assert data.now.value == 3


class Sampled(tud.IterableDataset):
    def __init__(self, steps):
        self.steps = steps

    def __iter__(self):
        for _ in range(self.steps):
            time.sleep(0.001)
            yield np.random.rand()


class Endless(tud.IterableDataset):
    def __iter__(self):
        while True:
            time.sleep(0.005)
            yield np.random.rand()


@pytest.mark.parametrize(("steps", "why"), [(100, "300 samples"), (30_000, "may deliver a whole epoch")])
@slow
def test_a_stream_that_counts_its_epoch_in_each_worker_keeps_their_number(steps, why):
    assert why in withheld(DataLoader(Sampled(steps), 4), num_workers=3)


@slow
def test_an_endless_stream_of_draws_may_have_more_workers():
    assert offered(DataLoader(Endless(), 4), num_workers=3).loader.num_workers == 3


class Capped(tud.IterableDataset):
    def __iter__(self):
        info = tud.get_worker_info()
        for index in range(info.id, 10**6, info.num_workers)[:250] if info else range(250):
            time.sleep(0.002)
            yield index


@slow
def test_a_stream_of_a_few_seconds_is_counted_whole():
    assert "750 samples, where yours has 250" in withheld(DataLoader(Capped(), 5), num_workers=3)


def in_blocks(shards, worker, workers):
    each = len(shards) // workers
    return shards[worker * each : (worker + 1) * each]


def after_shuffling(shards, worker, workers):
    return list(map(str, np.random.permutation(shards)))[worker::workers]


def in_turn(shards, worker, workers):
    return shards[worker::workers]


class LongShards(tud.IterableDataset):
    def __init__(self, split):
        self.split = split

    def read(self, shards):
        for shard in shards:
            for row in range(10**6):
                yield f"{shard} {row}"

    def __iter__(self):
        info = tud.get_worker_info()
        place = (info.id, info.num_workers) if info else (0, 1)
        yield from self.read(self.split([f"{number}.tar" for number in range(23)], *place))


@pytest.mark.parametrize(
    ("split", "status"), [(in_blocks, "wrong_data"), (after_shuffling, "wrong_data"), (in_turn, "ok")]
)
def test_shards_that_no_worker_takes_are_found_in_a_long_stream(split, status):
    assert one_row(LongShards(split), batch_size=4, num_workers=3, max_batches=8).status == status


class Relabelled(zoo.Made):
    def __init__(self):
        super().__init__(length=64, wait=0.001)
        self.labels = np.zeros(64)

    def relabel(self, labels):
        self.labels[:] = labels


class WarmingUp(zoo.Made):
    def __init__(self):
        super().__init__(length=64, wait=0.002)
        self.seen = 0

    def __getitem__(self, index):
        self.seen += 1
        return super().__getitem__(index), self.seen > 5000


class Growing(tud.Sampler):
    calls = 0

    def __iter__(self):
        self.calls += 1
        return iter(range(min(640, 64 * self.calls)))


@pytest.mark.parametrize(
    ("loader", "why"),
    [
        (DataLoader(Relabelled(), 4), "dataset.relabel"),
        (DataLoader(WarmingUp(), 4), "dataset.seen"),
        (DataLoader(zoo.Made(length=640), 4, sampler=Growing()), "__iter__"),
    ],
)
def test_state_that_moves_only_over_many_epochs_is_respected(loader, why):
    assert why in withheld(loader, num_workers=2, persistent_workers=True)


class SplitAfterShuffling(tud.IterableDataset):
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __iter__(self):
        order, info = self.rng.permutation(120), tud.get_worker_info()
        for index in order[info.id :: info.num_workers] if info else order:
            time.sleep(0.002)
            yield index, self.rng.random()


@slow
def test_a_generator_that_a_streams_split_depends_on_is_not_reseeded():
    loader = DataLoader(SplitAfterShuffling(), 4)
    assert "other samples" in withheld(loader, num_workers=2, persistent_workers=True)


class Scaling(DataLoader):
    def __init__(self, dataset, scale=1, **options):
        super().__init__(dataset, **options)
        self.scale = scale

    def __iter__(self):
        return (self.scale * batch for batch in super().__iter__())


class Hiding(Scaling):
    def __init__(self, dataset, factor=1, **options):
        super().__init__(dataset, factor, **options)


@pytest.mark.parametrize("kind", [Scaling, Hiding])
@slow
def test_a_subclass_gets_code_only_if_that_code_rebuilds_it(kind):
    generator = torch.Generator()
    loader = kind(zoo.Made(length=64), 3, batch_size=4, shuffle=True, generator=generator)
    advice = dlkit.tune(loader, num_workers=2, **BRIEF)
    assert points_to_the_loader(advice) == (kind is Hiding)
    assert ("loader = " in str(advice)) == (kind is Scaling)
    for new in [
        advice.loader(),
        *[pasted(advice.code, loader=loader, kind=kind) for _ in range(kind is Scaling)],
    ]:
        assert (type(new), new.num_workers, new.generator) == (kind, 2, generator)
        assert sorted(torch.cat(list(new)).tolist()) == list(range(0, 192, 3))


def test_objects_without_a_name_get_no_code_on_the_card():
    advice = dlkit.tune(
        DataLoader(zoo.Made(wait=0.002), 4, collate_fn=lambda rows: len(rows)), num_workers=2, **BRIEF
    )
    assert points_to_the_loader(advice)
    assert "YOUR_" not in str(advice) + advice._repr_html_()
    assert "YOUR_DATASET" in advice.code
    assert next(iter(advice.loader())) == 4


@slow
def test_workers_that_could_not_import_the_dataset_are_sent_it_by_the_loader_that_is_handed_out():
    loader = DataLoader(zoo.Made(lambda index: index, 8), 4)
    offer = offered(loader, num_workers=1, persistent_workers=True, multiprocessing_context="spawn")
    assert not offer.code
    assert "cannot import `<lambda>`" in offer.notes
    again = dlkit.tune(offer.loader, budget_s=1e-6, **BRIEF).loader()
    assert torch.cat(list(again)).tolist() == list(range(8))


@slow
def test_in_a_notebook_persistent_workers_come_with_a_word_on_interrupts(monkeypatch):
    monkeypatch.setattr("dlkit.tuning.conclusion.in_notebook", lambda: True)
    advice = dlkit.tune(DataLoader(range(64), 4), num_workers=1, persistent_workers=True, **BRIEF)
    assert "an interrupt ends them. Build the loader again" in " ".join(advice.caveats)


def sentence(index):
    return torch.full((4 + 200 * (index % 16 < 2) + index % 7,), index + 1)


def pad(samples):
    return pad_sequence(samples, batch_first=True)


SAMPLERS = {
    "a batch sampler": lambda data: {
        "batch_sampler": tud.BatchSampler(tud.SubsetRandomSampler(range(0, 1000, 2)), 32, True)
    },
    "distributed": lambda data: {"batch_size": 32, "sampler": tud.DistributedSampler(data, 2, 0)},
    "weighted": lambda data: {"batch_size": 32, "sampler": tud.WeightedRandomSampler([1, 0] * 500, 1000)},
}


@slow
@pytest.mark.parametrize("name", SAMPLERS)
@pytest.mark.checks("padding")
@remedies_win
def test_buckets_keep_each_epochs_indices_and_set_epoch(name):
    data = zoo.Made(sentence, 1000)
    loader = DataLoader(data, collate_fn=pad, **SAMPLERS[name](data))
    found = dlkit.diagnose(loader, step=lambda ids: time.sleep(1e-4 * ids.shape[1]), **QUIET)
    assert found.findings.advice[0].startswith("This changes training")
    buckets, epochs = pasted(code_of(found, "padding"), loader=loader), []
    for epoch in range(2):
        for each in (buckets, loader):
            if name == "distributed":
                each.sampler.set_epoch(epoch)
            torch.manual_seed(epoch)
            epochs.append([batch[:, 0].tolist() for batch in each])
    for new, old in (epochs[:2], epochs[2:]):
        assert collections.Counter(np.concatenate(new)) == collections.Counter(np.concatenate(old))
        assert np.mean([len(set(batch)) / len(batch) for batch in new]) > 0.9
    assert epochs[0] != epochs[2]
    assert type(found.loader().sampler) is type(loader.sampler)


class Batch(dict):
    pass


@slow
@pytest.mark.checks("oversized_storage")
@remedies_win
def test_cloned_views_keep_the_batchs_type():
    loader = DataLoader(zoo.Made(lambda index: Batch(clip=torch.zeros(2**23)[:16]), 24), None, num_workers=1)
    found = dlkit.diagnose(loader, **QUIET)
    for new in (found.loader(), pasted(code_of(found, "oversized_storage"), loader=loader)):
        batch = next(iter(new))
        assert (type(batch), batch["clip"].untyped_storage().nbytes()) == (Batch, 64)


class Disagreeing(zoo.Batched):
    def __getitems__(self, indices):
        return super().__getitems__(indices)[::-1]


@slow
@pytest.mark.checks("hidden_batched_fetch")
def test_a_remedy_that_changes_the_batches_is_withheld_with_the_reason():
    loader = DataLoader(tud.ConcatDataset([Disagreeing(length=200)]), 8)
    found = dlkit.diagnose(loader, **QUIET)
    assert found.findings.advice[0].startswith('The usual remedy is withheld: "Give the wrapper one')
    assert "under the same seeds. " in found.findings.advice[0]
    assert not code_of(found, "hidden_batched_fetch")
    assert found.loader().dataset is loader.dataset


class Uneven(tud.Dataset):
    """Each sample draws another amount, so two copies of the generator never stop in the same state."""

    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __len__(self):
        return 64

    def __getitem__(self, index):
        return self.rng.random(int(1000 * (index + 2) ** 0.5))[0]


@slow
def test_workers_get_their_own_numbers_though_no_two_reads_showed_a_repeat():
    loader = offered(DataLoader(Uneven()), num_workers=2, persistent_workers=True).loader
    draws = [each.item() for each in loader]
    assert loader.num_workers == 2
    assert len(set(draws)) == len(draws)


@slow
@remedies_win
@pytest.mark.parametrize("call", [partial(dlkit.tune, num_workers=2, max_batches=8), dlkit.diagnose])
def test_a_slow_sampler_and_collate_function_are_read_only_briefly(call, tmp_path):
    class SlowSampler(tud.Sampler):
        def __iter__(self):
            for index in range(20_000):
                time.sleep(0.001)
                (tmp_path / f"drew {index // 5000 * 5000}").touch()
                yield index

    def collate(samples):
        time.sleep(0.05)
        with (tmp_path / "small batches").open("a") as tally:
            tally.write("x" if len(samples) < 16 else "")
        return tud.default_collate(samples)

    call(DataLoader(range(20_000), 16, sampler=SlowSampler(), collate_fn=collate), step=0.002, **QUIET)
    assert [each.name for each in tmp_path.glob("drew*")] == ["drew 0"]
    assert 0 < (tmp_path / "small batches").stat().st_size < 250


@pytest.mark.checks("plan", "lost_in_workers")
@pytest.mark.slow
def test_loaders_are_compared_on_the_same_keys_whichever_check_comes_first(monkeypatch):
    judged, objections = [], judging.objections

    def spying(own, new, *rest, **options):
        judged.append(own.script.keys == new.script.keys)
        return objections(own, new, *rest, **options)

    monkeypatch.setattr(judging, "objections", spying)
    data = zoo.Made(lambda index: (random.random(), time.sleep(random.random() / 100))[0], 4000)
    dlkit.diagnose(DataLoader(data, 8, num_workers=1), device="cpu", progress=False)
    assert len(judged) > 1
    assert all(judged)
