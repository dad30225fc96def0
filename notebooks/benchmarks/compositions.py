"""Loaders composed at random from ordinary parts, and a plain training loop that judges advice on them.

The judge uses nothing of dlkit but the loaders that `tune` and `diagnose` hand out.
"""

import gc
import multiprocessing
import random
import time
import warnings
from collections import Counter, OrderedDict, namedtuple
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch.utils import data as tud

import dlkit

ROWS, EPOCHS, BATCH = 96, 3, 8
MODULE_RNG = np.random.default_rng(0)
Sample = namedtuple("Sample", "id value noise")


class Fields(OrderedDict):
    pass


@dataclass(frozen=True)
class Recipe:
    stream: bool
    wrapper: str
    sampler: str
    generator: str
    epoch: str
    edit: str
    container: str
    subclass: bool
    drop_last: bool
    workers: int
    persistent: bool
    method: str
    cost: str


def recipe(seed, methods=("fork",), *, curable=False):
    """A `curable` loader is slow for one of the reasons that diagnose has a changed loader for."""
    pick = random.Random(seed).choice
    stream = pick([False, False, True])
    samplers = ["none", "shuffle", "seeded", "subset", "weighted", "distributed", "replacement", "batches"]
    found = Recipe(
        stream=stream,
        wrapper=pick(["none", "chain"] if stream else ["none", "subset", "concat", "own"]),
        sampler=pick(["none", "shuffle"] if stream else samplers),
        generator=pick(["none", "global", "numpy", "python", "torch", "collator", "module", "rare", "fresh"]),
        epoch=pick(["none", "none", "method", "attribute", "shared", "counted" if stream else "none"]),
        edit=pick(["none", "none", "dataset", "step", "views"]),
        container=pick(["dict", "namedtuple", "subclass"]),
        subclass=pick([False, False, False, True]),
        drop_last=pick([False, False, True]),
        workers=pick([0, 0, 1, 2]),
        persistent=pick([False, True]),
        method=pick(methods),
        cost=pick(["waits", "waits", "cheap"]),
    )
    if curable:
        causes = [
            {"cost": "tensors", "sampler": pick(["none", "shuffle", "seeded"]), "subclass": False},
            {"cost": "bulk", "wrapper": pick(["concat", "own"])},
            {"cost": "blocks", "sampler": pick(samplers[1:])},
            {"cost": "cached", "workers": pick([1, 2]), "persistent": False},
            {"cost": "decodes", "generator": pick(["hidden", "rare", "global", "fresh", "torch"])},
            {"cost": "fixed", "generator": pick(["hidden", "none"]), "epoch": "none", "container": "dict"},
        ]
        found = replace(found, stream=False, wrapper=pick(["none", "subset", "concat", "own"]))
        found = replace(found, edit=pick(["none", "none", "step"]), **causes[seed % len(causes)])
        if found.cost == "tensors":
            found = replace(found, wrapper="none", generator="none", epoch="none")
    # torch cannot send one of its generators to a spawned worker.
    return (
        replace(found, generator="numpy") if found.generator == "torch" and found.method != "fork" else found
    )


def clean_value(index, epoch):
    return 0.0 if index % 41 == 7 else float(index + 1000 * epoch)


class Rows:
    """What both kinds of dataset share. One row in 41 is NaN, and is cleaned as it is read."""

    def __init__(self, recipe):
        self.recipe = recipe
        self.values = 2 * np.arange(ROWS, dtype=np.float32).reshape(-1, 1)
        self.values[7::41] = np.nan
        makers = {"python": random.Random, "torch": torch.Generator().manual_seed}
        if recipe.generator in ("numpy", "rare", "python", "torch"):
            self.rng = makers.get(recipe.generator, np.random.default_rng)(0)
        self.read, self.block = set(), None
        self.stage = torch.zeros(()).share_memory_() if recipe.epoch == "shared" else 0
        if recipe.epoch in ("attribute", "counted"):
            self.epoch = -1 if recipe.epoch == "counted" else 0

    def current(self):
        return int(self.epoch if self.recipe.epoch in ("attribute", "counted") else self.stage)

    def noise(self, index):
        kind = self.recipe.generator
        if kind == "torch":
            return torch.rand((), dtype=torch.float64, generator=self.rng).item()
        if kind in ("numpy", "python") or (kind == "rare" and index % 16 == 5):
            return self.rng.random()
        if kind == "fresh":
            return np.random.default_rng().random()
        return np.random.rand() if kind == "global" else -1.0

    def wait(self, index):
        free = {"cheap": True, "cached": index in self.read, "blocks": index // 12 == self.block}
        if not free.get(self.recipe.cost):
            time.sleep(0.001 if self.recipe.cost == "waits" else 0.003)
        if self.recipe.cost in ("cached", "blocks"):
            self.read.add(index)
            self.block = index // 12

    def sample(self, index):
        self.wait(index)
        return self.make(index)

    def make(self, index):
        row = self.values[index]
        if self.recipe.edit == "dataset":
            row /= 2
        else:
            row = row / 2
        value = np.nan_to_num(row + 1000 * self.current())
        fields = {"id": index, "value": value, "noise": self.noise(index)}
        if self.recipe.container == "namedtuple":
            return Sample(**fields)
        return Fields(fields) if self.recipe.container == "subclass" else fields


class UsesModule:
    def noise(self, index):
        return next(MODULE_RNG.random() for _ in range(1))


class Told:
    def set_epoch(self, epoch):
        if self.recipe.epoch == "shared":
            self.stage.fill_(epoch)
        else:
            self.stage = epoch


class Indexed(Rows, tud.Dataset):
    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        return self.sample(index)


class Bulk(Indexed):
    def __getitems__(self, indices):
        self.wait(indices[0])
        return [self.make(index) for index in indices]


class Fixed(Indexed):
    """All of its work repeats, but for one row's draw if that is `hidden`, which few reads miss."""

    def __init__(self, recipe):
        super().__init__(recipe)
        self.draws = [partial(float, -1)] * ROWS
        if recipe.generator == "hidden":
            self.draws[52] = partial(random.random)

    def decode(self, index):
        time.sleep(0.003)
        return self.values[index] / 2, self.draws[index]()

    def __getitem__(self, index):
        row, noise = self.decode(index)
        return {"id": index, "value": np.nan_to_num(row), "noise": noise}


class Decoding(Fixed):
    def __getitem__(self, index):
        row, noise = self.decode(index)
        row += 1000 * self.current()
        return {"id": index, "value": np.nan_to_num(row), "noise": max(noise, self.noise(index))}


class Streamed(Rows, tud.IterableDataset):
    def __iter__(self):
        if self.recipe.epoch == "counted":
            self.epoch += 1
        order = list(range(ROWS))
        if self.recipe.sampler == "shuffle":
            random.Random(self.current()).shuffle(order)
        info = tud.get_worker_info()
        return map(self.sample, order[info.id :: info.num_workers] if info else order)


KINDS = {}
for base in (Indexed, Bulk, Fixed, Decoding, Streamed):
    for mixins in ((), (Told,), (UsesModule,), (Told, UsesModule)):
        name = "".join(each.__name__ for each in (*mixins, base)) + "Rows"
        KINDS[base, mixins] = globals()[name] = type(name, (*mixins, base), {"__module__": __name__})


class Ready(tud.Dataset):
    """Batches that were made once, and are handed out as they are."""

    def __init__(self, recipe):
        self.recipe, self.ids = recipe, torch.arange(ROWS).view(-1, BATCH)
        self.values = torch.tensor([clean_value(index, 0) for index in range(ROWS)]).view(-1, BATCH, 1)

    def __len__(self):
        return len(self.ids)

    def __getitem__(self, index):
        return {"id": self.ids[index], "value": self.values[index], "noise": -torch.ones(BATCH)}


class Passing(tud.Dataset):
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[index]


class NoisyCollator:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __call__(self, samples):
        batch = tud.default_collate(samples)
        field(batch, "noise").copy_(torch.from_numpy(self.rng.random(len(samples))))
        return batch


class Offset(tud.DataLoader):
    """It marks each batch in the loop's own process."""

    def __init__(self, dataset, *arguments, mark=0, **options):
        super().__init__(dataset, *arguments, **options)
        self.mark = mark

    def __iter__(self):
        return ((batch, self.mark) for batch in super().__iter__())


def field(batch, name):
    return batch[Sample._fields.index(name)] if isinstance(batch, (list, tuple)) else batch[name]


def compose(recipe):
    """Return the loader, the dataset at its heart, and the training step."""
    MODULE_RNG.bit_generator.state = np.random.default_rng(0).bit_generator.state
    options = {"batch_size": BATCH, "drop_last": recipe.drop_last}
    if recipe.edit == "views":
        dataset = heart = Ready(recipe)
        options = {"batch_size": None, "shuffle": recipe.sampler != "none"}
    elif recipe.cost == "tensors":
        ready = Ready(recipe)
        dataset = heart = tud.TensorDataset(ready.ids.view(-1), ready.values.view(-1, 1), -torch.ones(ROWS))
        options = ordered(dataset, recipe.sampler, options)
    else:
        base = {"bulk": Bulk, "fixed": Fixed, "decodes": Decoding}.get(
            recipe.cost, Streamed if recipe.stream else Indexed
        )
        mixins = (Told,) if recipe.epoch in ("method", "shared") else ()
        mixins += (UsesModule,) if recipe.generator == "module" else ()
        heart = KINDS[base, mixins](recipe)
        dataset = wrapped(heart, recipe.wrapper)
        options = options if recipe.stream else ordered(dataset, recipe.sampler, options)
        if recipe.generator == "collator":
            options["collate_fn"] = NoisyCollator()
    if recipe.workers:
        options |= {"persistent_workers": recipe.persistent, "multiprocessing_context": recipe.method}
    make = Offset if recipe.subclass else tud.DataLoader
    loader = make(dataset, num_workers=recipe.workers, **options, **{"mark": 5} if recipe.subclass else {})

    def step(batch):
        if recipe.edit in ("step", "views"):
            field(batch[0] if recipe.subclass else batch, "value").div_(255)

    return loader, heart, step


def wrapped(dataset, wrapper):
    if wrapper == "subset":
        return tud.Subset(dataset, [index for index in range(ROWS) if index % 6])
    if wrapper == "concat":
        return tud.ConcatDataset([tud.Subset(dataset, range(50, ROWS)), tud.Subset(dataset, range(50))])
    if wrapper == "chain":
        return tud.ChainDataset([dataset])
    return Passing(dataset) if wrapper == "own" else dataset


def ordered(dataset, sampler, options):
    half = range(0, len(dataset), 2)
    if sampler == "batches":
        return {"batch_sampler": tud.BatchSampler(tud.SubsetRandomSampler(half), BATCH, options["drop_last"])}
    choices = {
        "none": {},
        "shuffle": {"shuffle": True},
        "seeded": {"shuffle": True, "generator": torch.Generator().manual_seed(0)},
        "subset": {"sampler": tud.SubsetRandomSampler(half)},
        "weighted": {"sampler": tud.WeightedRandomSampler([index % 2 for index in range(len(dataset))], 64)},
        "distributed": {"sampler": tud.DistributedSampler(dataset, num_replicas=2, rank=1)},
        "replacement": {"sampler": tud.RandomSampler(dataset, replacement=True, num_samples=70)},
    }
    return options | choices[sampler]


@dataclass
class Training:
    ids: list  # by epoch, in order
    clean: bool  # every value is what its index and epoch call for
    draws: list
    forms: set


def train(recipe, loader, heart, step):
    seen = Training([], True, [], set())
    for epoch in range(EPOCHS):
        if recipe.sampler == "distributed" and type(heart) is not Ready:
            loader.sampler.set_epoch(epoch)
        if hasattr(heart, "set_epoch"):
            heart.set_epoch(epoch)
        elif recipe.epoch == "attribute":
            heart.epoch = epoch
        seen.ids.append([])
        for whole in loader:
            batch, mark = whole if recipe.subclass else (whole, None)
            ids, values = field(batch, "id").tolist(), field(batch, "value").flatten().tolist()
            follows = recipe.epoch != "none" and type(heart) is not Ready
            seen.clean &= values == [clean_value(index, epoch if follows else 0) for index in ids]
            seen.ids[-1] += ids
            seen.draws += [each for each in field(batch, "noise").tolist() if each >= 0]
            seen.forms.add((type(batch), field(batch, "value").dtype, mark))
            step(whole)
    return seen


def harms(recipe, old, new):
    """Yield each way in which training with the new loader is worse than with the old."""
    if old.forms != new.forms:
        yield f"batches are {new.forms}, not {old.forms}"
    if old.clean and not new.clean:
        yield "values are wrong"
    if [len(each) for each in old.ids] != [len(each) for each in new.ids]:
        yield "an epoch has another length"
    by_chance = recipe.sampler in ("weighted", "replacement") and not recipe.stream and recipe.edit != "views"
    if by_chance or recipe.drop_last:
        pool = set(train_pool(recipe))
        if not {index for each in new.ids for index in each} <= pool:
            yield "held-out samples are read"
        if not by_chance and any(len(set(each)) < len(each) for each in new.ids):
            yield "samples repeat"
    elif list(map(Counter, old.ids)) != list(map(Counter, new.ids)):
        yield "an epoch has other samples"
    if (old.ids[1] == old.ids[2]) != (new.ids[1] == new.ids[2]):
        yield "the order no longer varies from epoch to epoch as it did"
    if len(set(old.draws)) == len(old.draws) and len(set(new.draws)) < len(new.draws) and not_by_luck(recipe):
        yield "random draws repeat"
    if bool(old.draws) != bool(new.draws):
        yield "the augmentation is gone"


def not_by_luck(recipe):
    """A rare draw may have been made too seldom in the old loader's workers to repeat."""
    return recipe.generator != "rare" or not recipe.workers


def train_pool(recipe):
    loader, heart, _ = compose(recipe)
    if recipe.stream or type(heart) is Ready:
        return range(ROWS)
    places = range(len(loader.dataset))
    places = {"subset": places[::2], "batches": places[::2], "weighted": places[1::2]}.get(
        recipe.sampler, places
    )
    return [int(field(loader.dataset[place], "id")) for place in places]


def snapshot(heart):
    state = {name: value for name, value in vars(heart).items() if name != "recipe"}
    if rng := state.pop("rng", None):
        state["rng"] = (
            rng.bit_generator.state
            if hasattr(rng, "bit_generator")
            else getattr(rng, "getstate", None) and rng.getstate()
        )
    return repr(
        {name: value.tolist() if hasattr(value, "tolist") else value for name, value in state.items()}
    )


def advice_on(recipe, call, **options):
    """Return how many changed loaders the call handed out, and what harm it or they did."""
    old = train(recipe, *compose(recipe))
    loader, heart, step = compose(recipe)
    before = snapshot(heart)
    if call is dlkit.tune:
        options["multiprocessing_context"] = recipe.method
    answer = call(loader, step=step, progress=False, device="cpu", **options)
    found = [] if snapshot(heart) == before else ["the call changed the dataset"]
    if call is dlkit.tune:
        codes = [answer.code] if answer.code in str(answer) else []
        changed = any(
            getattr(loader, name) != answer.settings[name] for name in ("num_workers", "persistent_workers")
        )
    else:
        codes = [code for each in answer.findings.advice if (code := each.partition("\n\n")[2])]
        changed = bool(codes) or answer.speedup > 1
    found += harms(recipe, old, train(recipe, answer.loader(), heart, step))
    for code in (
        codes if recipe.method == "fork" else ()
    ):  # a spawned worker cannot import what `exec` defines
        loader, heart, step = compose(recipe)
        variables = {"loader": loader, "Offset": Offset, "MODULE_RNG": MODULE_RNG}
        for _ in range(2):
            exec(code, variables)
        found += [
            f"pasted: {each}" for each in harms(recipe, old, train(recipe, variables["loader"], heart, step))
        ]
        variables.clear()  # its functions make a cycle, and torch is slow to end workers that are in one
    return changed, found, answer


def arguments(seed, call):
    """Leave half of tune's answers to its own choice, and ask for some setting in the others."""
    if call is not dlkit.tune:
        return {}
    pick = random.Random(-seed).choice
    asked = {"num_workers": pick([0, 1, 2, 3]), "persistent_workers": pick([False, True])}
    return {"torch_threads": 1, "max_batches": 24} | pick([asked, {"num_workers": [0, 1, 3]}])


def outcome(seed):
    """Put every fifth loader to diagnose, and every 20th to tune with spawned workers."""
    warnings.filterwarnings("ignore", "This DataLoader will create")
    torch.set_num_threads(1)
    gc.collect()  # or a forked worker collects an earlier loader, and torch prints an error
    call = dlkit.tune if seed % 5 else dlkit.diagnose
    method = "spawn" if seed % 20 == 1 else "fork"
    multiprocessing.set_start_method(method, force=True)  # as on Linux, or as on macOS and Windows
    options = arguments(seed, call)
    if call is dlkit.tune:
        options["budget_s"] = 15 if method == "fork" else 60
    made_of = recipe(seed, [method], curable=call is dlkit.diagnose and seed % 25 > 0)
    try:
        changed, found, answer = advice_on(made_of, call, **options)
    except Exception as error:  # noqa: BLE001
        changed, found, answer = False, [f"raised {error!r}"], ""
    said = " ".join(str(answer).split())
    return {
        "call": call.__name__,
        "workers": method,
        "loaders": 1,
        "changed": changed,
        "mended": "So the new loader" in said,
        "withheld": "ithheld" in said,
        "harmed": bool(found),
        "harms": found,
    }
