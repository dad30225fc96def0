"""Which runs of one dataset may be pooled, and which differ by more than noise."""

import math
from collections.abc import Hashable, Mapping, Sequence
from statistics import fmean, median
from typing import NamedTuple

import numpy as np
import pandas as pd

from dlkit.common.notes import BAD_DATA_MARK
from dlkit.results.columns import CONTEXT, SETTING, to_frame
from dlkit.results.records import ResultRecord, any_noted, grouped, known, medians
from dlkit.results.ties import setting_error

RUN_SPREAD = 0.04  # how far a machine's speed moves from one run to the next
REACH = 3  # standard errors
CHANGED_SHARE = 0.25  # of the shared settings; fewer may be outliers
_TRIAL = [*CONTEXT, *SETTING, "status", "samples_per_s", "total_s"]  # no two trials have these alike


class Speed(NamedTuple):
    """One setting in one run. The rate is 0 if the setting gave an error or wrong data."""

    samples_per_s: float
    error: float
    bad_data: bool = False


Speeds = Mapping[Hashable, Speed]


def distinct(results: pd.DataFrame) -> pd.DataFrame:
    """Leave out rows that were loaded before, allowing for the digits that a spreadsheet drops."""
    keys = results[[*CONTEXT, *SETTING, "run", "repeat", "status", "samples"]]
    rate = results["samples_per_s"].map("{:.6g}".format)
    return results[~keys.assign(rate=rate).duplicated().to_numpy()].reset_index(drop=True)


def joined(*frames: pd.DataFrame) -> pd.DataFrame:
    """Join results, oldest first. A trial that did not work gives way to a later attempt, if one was made."""
    rows = distinct(pd.concat([frame for frame in frames if len(frame)] or [to_frame()]))
    trial, attempted = _numbered(rows, *CONTEXT, *SETTING, "repeat"), rows["status"] != "skipped"
    rows = rows[attempted | ~attempted.groupby(trial).transform("any")]
    retried = trial[rows.index].duplicated(keep="last") & (rows["status"] != "ok")
    return rows[~retried].reset_index(drop=True)


def with_repeats(results: pd.DataFrame, trials: pd.DataFrame) -> pd.DataFrame:
    """Add trials as further repeats of their settings, so that they replace none. Known ones are left out."""
    rows = pd.concat([frame for frame in (results, trials) if len(frame)] or [results], ignore_index=True)
    setting, is_new = _numbered(rows, *CONTEXT, *SETTING), pd.Series(rows.index >= len(results))
    first_free = rows["repeat"].where(~is_new, -1).groupby(setting).transform("max") + 1
    rows["repeat"] = rows["repeat"].where(~is_new, first_free + is_new.groupby(setting).cumsum() - 1)
    return rows[~(is_new & rows.duplicated(_TRIAL))].reset_index(drop=True)


def without(results: pd.DataFrame, trials: pd.DataFrame) -> pd.DataFrame:
    """Leave out the rows of these trials, whatever repeat and run they have become."""
    both = pd.concat([frame for frame in (trials, results) if len(frame)] or [results])
    return results[~both.duplicated(_TRIAL).to_numpy()[len(trials) :]]


def _numbered(rows: pd.DataFrame, *names: str) -> "pd.Series[int]":
    return rows.groupby(list(names), dropna=False, sort=False).ngroup()


def differ(one: Speeds, other: Speeds) -> bool:
    """Say whether two runs differ at their shared settings by more than noise explains."""
    pairs = [(speed, other[setting]) for setting, speed in one.items() if setting in other]
    gaps, errors, flipped = [], [], []  # `flipped` are the pairs that worked in only one run
    for a, b in pairs:
        if a.samples_per_s and b.samples_per_s:
            gaps.append(math.log(a.samples_per_s / b.samples_per_s))
            errors.append(math.hypot(a.error, b.error))
        elif a.samples_per_s or b.samples_per_s:
            flipped.append((a, b))
    if len(flipped) > len(pairs) / 2 or any(a.bad_data or b.bad_data for a, b in flipped):
        return True
    if not gaps:
        return False
    if abs(median(gaps)) > REACH * math.hypot(RUN_SPREAD, fmean(errors) / math.sqrt(len(gaps))):
        return True
    return bool(np.mean(np.abs(gaps) > REACH * np.hypot(RUN_SPREAD, errors)) >= CHANGED_SHARE)


def pools_of_runs(trials: Sequence[ResultRecord]) -> dict[str, str]:
    """Name the pool of each run in one context by the first run in it. It is empty if all the runs agree."""
    if len(set(known(trials, "run"))) < 2:
        return {}
    numbers = {setting: at for at, setting in enumerate(grouped(trials, *SETTING))}  # quicker to look up
    runs = {run or "": own for run, own in grouped(trials, "run").items()}
    pools = _pools({run: _speeds(runs[run], numbers) for run in sorted(runs)})
    return pools if len(set(pools.values())) > 1 else {}


def _speeds(trials: Sequence[ResultRecord], numbers: Mapping[Hashable, int]) -> Speeds:
    telling = [trial for trial in trials if trial["status"] in ("ok", "error", "wrong_data")]
    speeds: dict[Hashable, Speed] = {}
    for setting, repeats in grouped(telling, *SETTING).items():
        timed = [trial for trial in repeats if trial["status"] == "ok" and (trial["samples_per_s"] or 0) > 0]
        rate, error = medians(timed, "samples_per_s")["samples_per_s"], setting_error(timed)
        speeds[numbers[setting]] = Speed(rate or 0.0, error or 0.0, any_noted(repeats, BAD_DATA_MARK))
    return speeds


def _pools(runs: Mapping[str, Speeds]) -> dict[str, str]:
    """Give each run, oldest first, the name of its pool."""
    pools: dict[str, Speeds] = {}
    names = {}
    for run, speeds in runs.items():
        names[run] = name = _pool_for(speeds, pools, run)
        pools[name] = {**speeds, **pools.get(name, {})}
    return names


def _pool_for(speeds: Speeds, pools: dict[str, Speeds], new: str) -> str:
    """Return the latest pool that a run agrees with, or else the latest of all if it contradicts none."""
    fitting = [name for name in reversed(pools) if not differ(pools[name], speeds)]
    for name in fitting:
        if pools[name].keys() & speeds.keys():
            return name
    if pools and len(fitting) == len(pools):
        return fitting[0]
    return new
