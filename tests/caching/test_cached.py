import copy
import dataclasses
import inspect
import multiprocessing
import os
import pickle
import random
import re
import subprocess
import sys
import time
from collections import namedtuple

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader

import dlkit
from tests import zoo
from tests.caching import makers
from tests.routes import METHODS, needs_fork

Pair = namedtuple("Pair", "first second")


def counting(function, **options):
    calls = []

    def counted(*args, **keywords):
        calls.append(args)
        return function(*args, **keywords)

    return dlkit.cached(counted, **options), calls


def epoch(loader):
    return sorted(torch.cat(list(loader)).tolist())


@pytest.mark.parametrize("method", [each for each in METHODS if each != "forkserver"])
def test_all_workers_and_epochs_share_every_kind_of_cache(method):
    parts = [dlkit.cached(makers.Plain()), makers.Method(), makers.Method(100), makers.Reader()]
    parts += [makers.Holding(dlkit.cached(makers.stamp)), makers.Holding(makers.decorated), makers.ByName()]
    data = ConcatDataset(parts)
    loader = DataLoader(data, None, shuffle=True, num_workers=1, multiprocessing_context=method)
    first = sorted(each.tolist() for each in loader)
    assert sorted(each.tolist() for each in loader) == first
    assert sorted(data[index].tolist() for index in range(len(data))) == first


def test_two_instances_and_their_copies_never_share_entries():
    one = makers.Method()
    others = [makers.Method(), copy.copy(one), copy.deepcopy(one), pickle.loads(pickle.dumps(one))]
    assert one[3].tolist() == one[3].tolist() == makers.Method.load(one, 3).tolist()
    for offset, other in enumerate(others, 1):
        other.offset = offset
        assert other[3][0] == 3 + offset
    assert [makers.Method(offset)[0][0] for offset in range(40)] == list(range(40))  # at reused addresses
    assert list(inspect.signature(makers.Method).parameters) == ["offset"]


@pytest.mark.parametrize(
    "value",
    [
        np.arange(24.0).reshape(2, 3, 4).transpose(2, 0, 1)[::2],
        np.frombuffer(b"read only", np.uint8),
        np.array(["2020-01-01"], "datetime64[s]"),
        np.zeros(3, [("a", "i4"), ("b", "f8")]),
        np.array(2.5),
        np.empty((0, 3)),
        np.array([None, "a"]),
        np.ones(2**21 + 3),
        torch.arange(100.0)[10:13],
        torch.ones(2, 3, dtype=torch.bfloat16),
        torch.tensor(True),
    ],
    ids=lambda value: f"{value.dtype}{tuple(value.shape)}",
)
def test_each_call_gets_an_equal_array_that_it_may_change(value):
    load, calls = counting(lambda: {"pair": Pair(value, None)})
    before = copy.deepcopy(value)
    for _ in range(3):
        found = load()["pair"].first
        assert (found.dtype, found.shape) == (before.dtype, before.shape)
        assert (found == before).all()
        found[...] = (torch.zeros_like if torch.is_tensor(found) else np.zeros_like)(found)
    assert (value == before).all()
    assert len(calls) == 1


def test_images_frames_and_none_are_kept():
    load, calls = counting(lambda: (Image.new("P", (4, 3), 7), pd.DataFrame({"a": [1.5], "b": ["x"]}), None))
    (image, frame, nothing), again = load(), load()
    assert (again[0], nothing, len(calls)) == (image, None, 1)
    assert again[1].equals(frame)


def test_arguments_that_differ_have_their_own_entries():
    load, calls = counting(lambda *args, **keywords: repr((args, keywords)))
    keys = [(), (1,), (1.0,), (True,), ("1",), (None,), ([1],), ((1,),), (np.ones(2),), (torch.ones(2),)]
    for _ in range(2):
        assert [load(*each) for each in copy.deepcopy(keys)] == [repr((each, {})) for each in keys]
        assert load(a=1) != load([("a", 1)])
    assert len(calls) == len(keys) + 2


OWN = np.random.default_rng(0)
MANY = [random.Random(seed) for seed in range(300)]


def from_a_new_torch_generator():
    generator = torch.Generator()
    generator.seed()
    return torch.rand((), generator=generator).item()


def test_a_generator_that_leaves_no_trace_is_not_frozen():
    load = dlkit.cached(from_a_new_torch_generator)
    assert load() != load()


def test_results_are_made_anew_when_what_they_read_changes():
    class Labels:
        def __init__(self):
            self.labels, self.options = np.zeros(3000), {"scale": 1}

        @dlkit.cached(reads=["self.labels", "self.options"])
        def get(self, index):
            return self.labels[index] * self.options["scale"], time.perf_counter()

    data = Labels()
    assert data.get(1) == data.get(1)
    time.sleep(0.1)
    data.labels[1] = 2
    assert data.get(1)[0] == 2
    data.options.update(scale=3)
    assert data.get(1)[0] == 6


@pytest.mark.parametrize(
    "draw",
    [
        random.random,
        random.gauss,
        np.random.rand,
        np.random.randn,
        *(
            np.random.Generator(kind(0)).random
            for kind in (np.random.MT19937, np.random.Philox, np.random.SFC64)
        ),
        lambda: torch.rand(()).item(),
        lambda: OWN.random(),
        lambda: MANY[-1].random(),
        lambda: np.random.default_rng().random(),
        lambda: random.Random().random(),
    ],
)
def test_a_value_whose_making_drew_is_not_kept(draw):
    load, calls = counting(lambda index: draw() if index == 7 else index)
    assert len({[load(index) for index in range(10)][7] for _ in range(3)}) == 3
    assert len(calls) == 12


def test_a_full_cache_keeps_what_it_has_and_goes_on():
    load, calls = counting(lambda index: np.full(2**18, index, np.uint8), max_mb=1.1)
    for _ in range(3):
        assert [load(index)[-1] for index in range(10)] == list(range(10))
    assert [index for (index,) in calls[10:]] == [*range(4, 10)] * 2


def test_by_default_all_caches_share_half_of_the_free_memory_and_one_that_ends_frees_its_part():
    code = """
import gc, os, dlkit
from dlkit.process import machine
machine.free_memory, os.environ["LOCAL_WORLD_SIZE"] = lambda: 4 * 1_050_000, "2"
def kept(load):
    return sum(load(index)[1] == load(index)[1] for index in range(20))
make = lambda: dlkit.cached(lambda index: (bytes(100_000), os.urandom(8)))
one, two = make(), make()
counts = [kept(one), kept(two)]
del one
gc.collect()
print(*counts, kept(two), *{"pandas", "plotly"} & set(__import__("sys").modules))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["10", "0", "10"]


@needs_fork
def test_a_full_disk_loses_nothing():
    import resource

    def fill(results):
        load, calls = counting(lambda index: np.full(2**16, index, np.uint8))
        resource.setrlimit(resource.RLIMIT_FSIZE, (3 * 2**16 + 5000, resource.RLIM_INFINITY))
        results.put(([int(load(index % 8)[-1]) for index in range(16)], len(calls)))

    context = multiprocessing.get_context("fork")
    (child := context.Process(target=fill, args=(results := context.Queue(),))).start()
    assert results.get(timeout=30) == ([*range(8)] * 2, 13)
    child.join()


@needs_fork
def test_a_worker_that_is_killed_while_writing_spoils_nothing():
    load = dlkit.cached(lambda index: np.full(2**19, index, np.int32), max_mb=300)
    for start in range(0, 120, 30):
        child = multiprocessing.get_context("fork").Process(
            target=lambda at: [load(at + n) for n in range(30)], args=(start,)
        )
        child.start()
        time.sleep(0.02)
        child.kill()
        child.join()
    assert all((load(index) == index).all() for index in [*range(120)] * 2)


@pytest.mark.skipif(sys.platform == "win32", reason="its files have a name while they are open")
def test_no_file_can_be_found_by_others_or_be_left_behind(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    load, calls = counting(np.ones, max_mb=1)
    assert (load(3).sum(), load(3).sum(), len(calls), list(tmp_path.iterdir())) == (3, 3, 1, [])


def test_a_dataset_keeps_its_attributes_and_its_batched_fetch():
    class Bulk(zoo.Made):
        asked = ()

        def __getitems__(self, indices):
            self.asked += (list(indices),)
            return [2 * index for index in indices]

    data = dlkit.cached(inner := Bulk(length=8))
    data.label = "set"
    assert data.__getitems__([1, 2]) == [2, 4]
    assert epoch(DataLoader(data, 4)) == list(range(0, 16, 2))
    assert (inner.asked, inner.label, len(data)) == (([1, 2], [0, 3], [4, 5, 6, 7]), "set", 8)
    assert dlkit.cached(data) is data


def test_a_value_that_cannot_be_kept_is_returned_with_one_warning():
    load = dlkit.cached(lambda: (each for each in "ab"))
    with pytest.warns(UserWarning, match="cannot be pickled") as caught:
        assert [list(load()), list(load())] == [["a", "b"]] * 2
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: dlkit.cached(512), TypeError, "512.*max_mb="),
        (lambda: dlkit.cached(None), TypeError, "None"),
        (lambda: dlkit.cached(DataLoader(range(3))), TypeError, "its dataset"),
        (lambda: dlkit.cached(zoo.Stream()), TypeError, "stream"),
        (lambda: dlkit.cached(makers.Plain), TypeError, "an instance"),
        (lambda: dlkit.cached(lambda: (yield)), TypeError, "only once"),
        (lambda: dlkit.cached(staticmethod(len)), TypeError, "below @staticmethod"),
        (lambda: dlkit.cached(len, max_mb=0), ValueError, "max_mb=0"),
        (lambda: dlkit.cached(reads="self.size"), TypeError, "list of names"),
        (lambda: dlkit.cached(max_mb="1G"), TypeError, "max_mb='1G'"),
        (lambda: dlkit.cached(repr)(multiprocessing.Lock()), TypeError, "an index or a path"),
    ],
)
def test_bad_arguments_are_named(call, error, words):
    with pytest.raises(error, match=words):
        call()


@needs_fork
@pytest.mark.parametrize(("max_mb", "share"), [(None, 1), (10, 0.5)])
def test_a_sweep_times_a_later_epoch_and_leaves_the_users_cache_alone(max_mb, share):
    data = dlkit.cached(zoo.Made(lambda index: np.full(2**12, os.getpid()), 640, wait=0.01), max_mb=max_mb)
    row = dlkit.sweep(data, batch_size=4, num_workers=0, device="cpu", progress=False).iloc[0]
    assert "after the first" in row.note
    assert row.samples_per_s > 1000 if share == 1 else 120 < row.samples_per_s < 220
    assert data[0][0] == os.getpid()


@dataclasses.dataclass(slots=True)
class Slotted:
    value: object = 1


def defaults():
    return type("Child", (type("Defaults", (), {"value": 1, "__module__": __name__}),), {})


HOLDERS = {
    "slots": lambda: [Slotted()] * 2,
    "a class": lambda: [defaults()] * 2,
    "a base class": lambda: (kind := defaults(), kind.__base__),
    "an instance's class": lambda: ((kind := defaults())(), kind),
}
VALUES = [2, torch.float16, torch.float32, np.float32, np.float64, np.dtype("u1"), np.log, np.exp, min, max]
VALUES += [{"cat"}, {"dog"}, re.compile("a"), re.compile("b"), slice(1), slice(2), torch.device("meta")]


@pytest.mark.parametrize("read", ["settings", "settings.value"])
@pytest.mark.parametrize("holder", HOLDERS)
def test_a_setting_is_followed_however_it_is_held_and_whatever_it_is(holder, read):
    (settings, changed), made = HOLDERS[holder](), []

    @dlkit.cached(reads=[read])
    def shown(index):
        made.append(index)
        return repr(settings.value)

    for value in VALUES:
        changed.value = value
        assert [shown(0), shown(0)] == [repr(value)] * 2
    assert len(made) == len(VALUES)
