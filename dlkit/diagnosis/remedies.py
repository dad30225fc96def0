"""Remedies that are changed loaders, and what their trials need."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, WeightedRandomSampler

from dlkit.caching.rewritten import Rewrite, Rewritten, Watchful
from dlkit.caching.stacked import Announced, Stacked, gathered
from dlkit.common.setting import Setting
from dlkit.diagnosis.examining import Repeats
from dlkit.rehearsal.names import Change
from dlkit.rehearsal.rehearsal import Offer
from dlkit.spec.frameworks import Origin
from dlkit.spec.loader import LoaderSpec
from dlkit.spec.samplers import key_pool
from dlkit.study.context import TrialContext
from dlkit.study.warming import fill_cache

MOST_REGROUPED = 500_000  # samples; sorting more would take seconds in every trial


def adopt_with_own_cache_full(offer: Offer, context: TrialContext) -> None:
    offer.code.adopt(context)
    fill_cache(context, is_users_own=True)


def caching(setting: Setting, repeats: Repeats) -> Change:
    """Keep the results of the cuts."""
    wrap = partial(_cached, repeats.rewrites, repeats.opened if repeats.keeps_whole else None)
    return Change(setting, {"dataset": "_cached($dataset)"}, {"_cached": wrap})


def stacking(spec: LoaderSpec, setting: Setting, repeats: Repeats) -> Change | None:
    """Keep every sample as a row, if the loader leaves batching to torch."""
    sampler = spec.options.get("sampler")
    known_order = sampler is None or key_pool(sampler) is not None or type(sampler) is WeightedRandomSampler
    plain = spec.kind is DataLoader and spec.origin == Origin() and "batch_sampler" not in spec.options
    if not (repeats.stacked_bytes and plain and known_order and (setting.batch_size or 1) > 1):
        return None
    if "worker_init_fn" in spec.options and setting.num_workers:  # a sample may be read without it
        return None
    keywords = spec.replace(setting).keywords()
    names = ("batch_size", "num_workers", "prefetch_factor", "multiprocessing_context", "timeout")
    options = {name: keywords[name] for name in names if name in keywords}
    stack = partial(_stacked, repeats, options | {"drop_last": setting.drop_last})
    return Change(
        setting.replace(num_workers=0),
        {
            "dataset": "(_rows := _stacked($dataset))",
            "sampler": "_Announced($sampler, _rows)",
            "collate_fn": "_gathered",
        },
        {"_stacked": stack, "_Announced": Announced, "_gathered": gathered},
    )


def _cached(rewrites: Sequence[Rewrite], opened: Collection[str] | None, dataset: Any) -> Any:
    dataset = Rewritten(dataset, rewrites) if rewrites else dataset
    return dataset if opened is None else Watchful(dataset, opened)


def _stacked(repeats: Repeats, options: Mapping[str, Any], dataset: Any) -> Stacked:
    return Stacked(_cached(repeats.shared_rewrites, None, dataset), repeats.opened, options)


def regrouping(spec: LoaderSpec, setting: Setting, samples: float, batches: int, key: str) -> Change | None:
    """Sort each epoch by `key` into groups of so many batches, if that can be done."""
    own = spec.options.get("batch_sampler")
    size = own.batch_size if type(own) is BatchSampler else setting.batch_size
    if not size or samples > MOST_REGROUPED or spec.is_stream:
        return None
    rest = [str(size)]
    if batches > 1:
        rest.append(f"batches={batches}")
    if key:
        rest.append(f"key={key}")
    change = Change(setting, {"sampler": f"Grouped($sampler, {', '.join(rest)})"})
    if own is None:
        return change
    code = f"BatchSampler(Grouped($batch_sampler.sampler, {', '.join(rest)}), {size}, {own.drop_last})"
    return replace(change, arguments={"batch_sampler": code})
