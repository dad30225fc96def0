"""Which settings cannot be told from the fastest, and which of those is the cheapest."""

from statistics import NormalDist

import numpy as np
import pandas as pd

from dlkit.timing.metrics import UNKNOWN_ERROR

MOST_ERROR = 0.1  # so that a slow setting cannot tie by being erratic
FALSE_GAP = 0.05  # the accepted chance that noise alone puts a setting behind some other one
MOST_RIVALS = 20  # in a larger grid, few more settings than this are near the fastest
NEAR, ENOUGH_REPEATS = 0.9, 4  # with so many repeats of both, a setting must have this share of the fastest
SAME_MEMORY = 1.05  # measured memory moves this much from run to run


def setting_errors(
    rates: "pd.Series[float]", errors: "pd.Series[float]", setting: "pd.Series[int]"
) -> "pd.Series[float]":
    """Return each setting's relative standard error. Its trials' own errors count as one more repeat."""
    logs = pd.Series(np.log(rates.where(rates > 0))).groupby(setting)
    own = (errors.fillna(UNKNOWN_ERROR) ** 2).where(rates.notna()).groupby(setting).mean()
    count = logs.count().clip(lower=1)
    return (own + (count - 1) * logs.var().fillna(0)) ** 0.5 / count


def mark_ties(
    sound: pd.DataFrame, errors: "pd.Series[float]", context: "pd.Series[int]"
) -> tuple["pd.Series[bool]", "pd.Series[bool]"]:
    """Return `tied` and `recommended` for every setting, given the summary's rows that may win."""
    group = 2 * context[sound.index] + sound["shuffle"].astype(int)
    rivals = (group.groupby(group).transform("size") - 1).clip(1, MOST_RIVALS)
    reach = rivals.map({count: NormalDist().inv_cdf(1 - FALSE_GAP / count) for count in rivals.unique()})
    errors = errors.clip(upper=MOST_ERROR)

    def near_the_highest(values: "pd.Series[float]") -> "pd.Index[int]":
        """Return the rows within their errors of their group's highest, and all that lie between."""
        rows = values.index
        highest = values.groupby(group).transform("idxmax").astype(int)
        error = np.hypot(errors[rows], errors[highest].to_numpy())
        near = values * np.exp(reach[rows].astype(float) * error) >= values[highest].to_numpy()
        return rows[values >= values.where(near).groupby(group).transform("min")]

    # Workers that are slow to start can have the highest rate and yet the longest epoch.
    epochs = sound["epoch_s"][sound["epoch_s"] > 0]
    longer = epochs.index.difference(near_the_highest(1 / epochs))
    tied = sound.loc[near_the_highest(sound["samples_per_s"].drop(longer))]
    fastest = tied.loc[tied["samples_per_s"].groupby(group).transform("idxmax").astype(int)].set_axis(
        tied.index
    )
    is_settled = np.minimum(tied["repeats"], fastest["repeats"]) >= ENOUGH_REPEATS
    tied = tied[~is_settled | (tied["samples_per_s"] >= NEAR * fastest["samples_per_s"])]

    fewest = tied[tied["num_workers"] == tied["num_workers"].groupby(group).transform("min")]
    least = fewest["memory_mb"].groupby(group).transform("min")
    batches = 1 + fewest["num_workers"] * fewest["prefetch_factor"].fillna(0)
    expense = fewest.assign(
        more_memory=fewest["memory_mb"] > SAME_MEMORY * least,
        in_flight=batches * fewest["batch_size"].fillna(1),
        unordered=~fewest["in_order"],
    )
    names = ["more_memory", "in_flight", "unordered", "persistent_workers", "pin_memory", "torch_threads"]
    cheapest = expense.sort_values(names, kind="stable").groupby(group).head(1)
    everyone = context.index.to_series()
    return everyone.isin(tied.index), everyone.isin(cheapest.index)
