"""The frame of a comparison, and its answer in one sentence. A column that is not named here is an axis."""

import numpy as np
import pandas as pd

from dlkit.common.words import in_series, number, plural

MEASURED = {
    "seconds": "float64",
    "speedup": "float64",
    "speedup_low": "float64",
    "speedup_high": "float64",
    "time_saved_pct": "float64",
    "verdict": "object",
    "note": "object",
    "times": "object",
}
COMPARISON_COLUMNS = ("candidate", *MEASURED, "same_output")
MOST_NAMED = 3  # candidates in the sentence


def is_comparison(given: object) -> bool:
    return isinstance(given, pd.DataFrame) and {"candidate", "speedup"} <= set(given)


def completed(comparison: pd.DataFrame) -> pd.DataFrame:
    """Give back the columns that a selection has left out. The verdict follows from those that are there."""
    lacking = [name for name in COMPARISON_COLUMNS if name not in comparison]
    rows = comparison.reindex(columns=[*comparison.columns, *lacking]).reset_index(drop=True)
    low, high = (rows[name].fillna(rows["speedup"]) for name in ("speedup_low", "speedup_high"))
    if "verdict" in lacking:
        signs = [(low == 1) & (high == 1), low > 1, high < 1]
        verdicts = pd.Series(
            np.select(signs, ["baseline", "faster", "slower"], "no difference"), dtype=object
        )
        rows["verdict"] = verdicts.where(rows["speedup"].notna())
    if "seconds" not in lacking:  # a candidate whose baseline failed has a time
        rows["verdict"] = rows["verdict"].astype(object).mask(rows["seconds"].isna(), "failed")
    return rows.assign(note=rows["note"].astype("string").fillna(""), speedup_low=low, speedup_high=high)


def conclusion(comparison: pd.DataFrame) -> str:
    """Say which candidate is faster, and by how much."""
    rows = completed(comparison)
    judged = rows[rows["verdict"].isin(["faster", "slower", "no difference"])]
    failures = rows[rows["verdict"] == "failed"]
    failed = list(map(str, failures["candidate"].unique()))
    if judged.empty:
        why = f"{in_series(failed)} failed" if failed else "no candidate has a speedup over the baseline"
        note = next(filter(None, [*failures["note"], *rows["note"]]), "")
        return f"Nothing could be compared, as {why}. {note}".strip()
    baseline = next(iter(rows.loc[rows["verdict"] == "baseline", "candidate"]), "the baseline")
    rivals = sorted(judged.groupby("candidate", sort=False), key=lambda each: -each[1]["speedup"].median())
    clauses = [f"{name} {_standing(own, str(baseline))}" for name, own in rivals[:MOST_NAMED]]
    if others := rivals[MOST_NAMED:]:
        clauses.append(f"and {plural(len(others), 'other')} came behind")
    if failed:
        clauses.append(f"{in_series(failed)} failed")
    return "; ".join(clauses) + "."


def _standing(rows: pd.DataFrame, baseline: str) -> str:
    parts = []
    if len(faster := rows.loc[rows["verdict"] == "faster", "speedup"]):
        parts.append(f"is {_between(faster)} times as fast as {baseline}{_where(faster, rows)}")
    if len(slower := rows.loc[rows["verdict"] == "slower", "speedup"]):
        parts.append(
            f"is slower than {baseline}{_where(slower, rows)}, taking {_between(1 / slower)} times as long"
        )
    said = ", and ".join(parts) or f"cannot be told apart from {baseline}"
    same = rows["same_output"].astype("boolean").fillna(True).all()
    return said if same else f"{said}, but gives other data"


def _between(ratios: "pd.Series[float]") -> str:
    return " to ".join(dict.fromkeys(map(number, [ratios.min(), ratios.max()])))


def _where(some: "pd.Series[float]", rows: pd.DataFrame) -> str:
    return "" if len(some) == len(rows) else f" at {len(some):,} of {len(rows):,} points"
