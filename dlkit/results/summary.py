"""One row per setting, and which of them is best."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from dlkit.common.notes import BAD_DATA_MARK, UNSTACKABLE_MARK
from dlkit.results.columns import CONTEXT, DTYPES, MEASURES, SETTING, checked
from dlkit.results.records import ResultRecord, any_noted, grouped, known, medians, records_of
from dlkit.results.runs import distinct, pools_of_runs
from dlkit.results.ties import cheapest, setting_error, tied_for_fastest

# A setting takes the first of these that any of its repeats had.
_WORST_FIRST = ("wrong_data", "crashed", "timeout", "error", "ok", "skipped")

_ALONE = "Runs only because a batch of one needs no stacking; pass a collate_fn and measure again."
_UNREACHED = "Ended before it reached the data that fails other settings, so it is not recommended."
_APART = "Kept apart, as another run differs at the same settings by more than noise. "

_SUMMARIZED = [*CONTEXT, *SETTING, *MEASURES, "run", "status", "note", "samples_per_s_error"]
_SUMMARY_DTYPES = {
    **{name: DTYPES[name] for name in (*CONTEXT, *SETTING, "status") if name != "ranks"},
    "best": "bool",
    "repeats": "int64",
    **dict.fromkeys(("samples_per_s", "samples_per_s_low", "samples_per_s_high", "spread"), "float64"),
    **dict.fromkeys(MEASURES, "float64"),
    "note": "string",
    "tied": "bool",
    "recommended": "bool",
    "ranks": "int64",
}


def summarize(results: pd.DataFrame) -> pd.DataFrame:
    """Give one row per dataset, machine, device, step, ranks and setting, with the best of each first.

    Figures are medians over the `repeats` that were measured. `samples_per_s_low` and `samples_per_s_high`
    are the slowest and fastest repeat, and `spread` is their distance as a share of the median.
    `best` marks the fastest setting that never failed or delivered wrong data. `tied` marks those that
    cannot be told from the fastest, and `recommended` the cheapest of them.
    Runs that differ by more than noise are kept apart, with the `run` added to their `dataset`.
    """
    records = [record for ranked in collapse(results, "samples_per_s") for record in ranked]
    for record in records:
        if record["run"] is not None:
            record["dataset"] = f"{record['dataset']} (run {record['run']})"
            record["note"] = (_APART + record["note"]).strip()
    return pd.DataFrame(records, columns=list(_SUMMARY_DTYPES)).astype(_SUMMARY_DTYPES)


def collapse(results: pd.DataFrame, metric: str) -> list[list[dict[str, Any]]]:
    """Return the records of `summarize`, in one list for each context and pool of runs.

    The range and spread are taken over `metric`. Each record also has `run`, `runs` and `error`.
    """
    trials = records_of(distinct(checked(results))[_SUMMARIZED])
    for alike in grouped(trials, *CONTEXT).values():
        pools = pools_of_runs(alike)
        for trial in alike:
            trial["pool"] = pools.get(trial["run"] or "")
    return [_ranked(pooled, metric) for pooled in grouped(trials, *CONTEXT, "pool").values()]


def _ranked(trials: Sequence[ResultRecord], metric: str) -> list[dict[str, Any]]:
    """Summarize trials that may be pooled. Last come settings that worked only by avoiding a fault."""
    run = {"run": trials[0]["pool"], "runs": len(set(known(trials, "run")))}
    records = [_summary_of(repeats, metric) for repeats in grouped(trials, *SETTING).values()]
    cannot_stack = any_noted((trial for trial in trials if trial["status"] == "error"), UNSTACKABLE_MARK)
    has_bad_data = any_noted(trials, BAD_DATA_MARK)

    sound, failed, skipped, got_by = [], [], [], []
    for record in records:
        record.update(run)
        if record["status"] == "skipped":
            skipped.append(record)
        elif record["status"] != "ok" or record["samples_per_s"] is None:
            failed.append(record)
        elif cannot_stack and record["batch_size"] == 1:
            got_by.append(record | {"note": _ALONE})
        elif has_bad_data:
            got_by.append(record | {"note": _UNREACHED})
        else:
            sound.append(record)

    for rivals in grouped(sound, "shuffle").values():
        tied = tied_for_fastest(rivals)
        for record in tied:
            record["tied"] = True
        cheapest(tied)["recommended"] = True
    tiers = (sound, failed, skipped, got_by)
    ranked = [each for tier in tiers for each in sorted(tier, key=lambda r: -(r["samples_per_s"] or 0))]
    ranked[0]["best"] = bool(sound)
    return ranked


def _summary_of(repeats: Sequence[ResultRecord], metric: str) -> dict[str, Any]:
    """One setting is represented by its trial with the worst status, preferring one that has a note."""
    worst = min(repeats, key=lambda trial: (_WORST_FIRST.index(trial["status"]), not trial["note"]))
    measured = [trial for trial in repeats if trial["status"] in ("ok", "wrong_data")]
    timed = [trial for trial in measured if trial["samples_per_s"] is not None]
    figures = medians(measured, *MEASURES)
    values, middle = known(measured, metric), figures[metric]
    low, high = (min(values), max(values)) if values else (None, None)
    return {
        **worst,
        **figures,
        "best": False,
        "tied": False,
        "recommended": False,
        "note": worst["note"] or "",
        "repeats": len(timed),
        "error": setting_error(timed),
        f"{metric}_low": low,
        f"{metric}_high": high,
        "spread": (max(values) - min(values)) / middle if middle and len(timed) > 1 else None,
    }
