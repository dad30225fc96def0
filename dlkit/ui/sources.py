"""What `explore` was given, and the controls that suit it."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from dlkit.loading.files import open_dataset
from dlkit.process import machine
from dlkit.results.columns import checked
from dlkit.results.storage import load_results
from dlkit.study.sweep import plan_for
from dlkit.tuning.snippet import Names
from dlkit.ui.controls import Controls, Range

_LARGEST_BATCH = 4096
_WORKERS = [0, 1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 16, 20, 24, 32, 48, 64, 96, 128]
_FIRST_BATCH_SIZES = (16, 128)


def as_results(given: Any) -> pd.DataFrame | None:
    """The results that `given` holds or names, or None if it is data to measure."""
    paths = given if isinstance(given, list | tuple) else [given]
    if paths and all(_is_csv(path) for path in paths):
        return load_results(*paths)
    if isinstance(given, pd.DataFrame):
        return checked(given).fillna({"dataset": "", "machine": ""})
    return None


def as_datasets(given: Any, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Datasets by their labels, with paths opened."""
    if not isinstance(given, Mapping):
        data = _opened(given)
        return {plan_for(data, **arguments).label: data}
    if not given:
        raise ValueError('The dict of datasets is empty. Pass one such as {"train": train_dataset}.')
    if "label" in arguments:
        raise TypeError("label cannot be given with a dict of datasets: its keys are the labels.")
    return {str(name): _opened(data) for name, data in given.items()}


def names_for(given: Any, datasets: Mapping[str, Any], arguments: Mapping[str, Any]) -> dict[str, Names]:
    """How the caller's code refers to each dataset. Call it while that code is on the stack."""
    sources = given.values() if isinstance(given, Mapping) else [given]
    return {
        label: Names(data, plan_for(data, **arguments).workload, None if source is data else source)
        for (label, data), source in zip(datasets.items(), sources, strict=True)
    }


def controls_for_results(results: pd.DataFrame) -> Controls:
    def seen(name: str) -> list[Any]:
        return list(results[name].dropna().unique().tolist())

    pinning = seen("pin_memory") or [False]
    return Controls(
        Range("Batch size", seen("batch_size")),
        Range("Workers", seen("num_workers")),
        pinning,
        None if len(pinning) > 1 else f"{'On' if pinning[0] else 'Off'} in all these results",
        seen("dataset"),
        seen("machine"),
    )


def controls_for_datasets(datasets: Mapping[str, Any], arguments: Mapping[str, Any]) -> Controls:
    plans = [plan_for(data, **arguments) for data in datasets.values()]
    given = plans[0].axes
    batched = [each for each in plans if each.base.batch_size is not None]
    own_sizes = [each.base.batch_size or 1 for each in batched if each.workload.template is not None]
    sizes = [size for size in given.get("batch_size", own_sizes or _FIRST_BATCH_SIZES) if size is not None]
    cores = machine.usable_cores()
    counts = given.get("num_workers", [0, min(max(cores, 4), 8), *(each.base.num_workers for each in plans)])
    powers = [2**power for power in range(max([_LARGEST_BATCH, *sizes]).bit_length())]

    problem = machine.hardware().pin_problem
    pinning = given.get("pin_memory", [False] if plans[0].workload.device == "cpu" else [False, True])
    return Controls(
        Range("Batch size", powers, sizes) if batched else Range("Batch size", []),
        Range("Workers", [count for count in _WORKERS if count <= max(16, 2 * cores, *counts)], counts),
        pinning,
        problem and f"Off: {problem}",
        list(datasets),
    )


def makes_own_batches(data: Any, arguments: Mapping[str, Any]) -> bool:
    return plan_for(data, **arguments).base.batch_size is None


def _is_csv(given: Any) -> bool:
    return isinstance(given, str | os.PathLike) and Path(given).suffix.lower() == ".csv"


def _opened(data: Any) -> Any:
    if isinstance(data, pd.DataFrame) or _is_csv(data):
        raise TypeError(
            "A dict names datasets to measure. To see results side by side, pass pd.concat(frames) or a "
            "list of .csv paths."
        )
    return open_dataset(data) if isinstance(data, str | os.PathLike) else data
