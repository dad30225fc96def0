"""A summary split by the conditions it was measured under, as plain values and words for charts and pages."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import geometric_mean

import pandas as pd

from dlkit.common.setting import OPTIONS, Setting
from dlkit.common.words import number, plural
from dlkit.results.columns import CONTEXT, SETTING
from dlkit.results.records import ResultRecord
from dlkit.results.runs import Speed, Speeds, differ
from dlkit.results.summary import collapse

_CONDITIONS = (*CONTEXT, "run")
_UNMENTIONED = (("device", "cpu"), ("step", "none"), ("ranks", 1), ("run", None))

RUN_NAME_END = ": "  # in a label, before the dataset
APART = "Runs that differ at the same settings by more than noise are kept apart, as something changed."


@dataclass(frozen=True)
class Group:
    """The settings measured for one dataset, machine, device, step and pool of runs, best first."""

    records: list[ResultRecord]
    # What tells this group from the others; empty when it is alone.
    name: str
    # What all the groups have in common.
    shared: str
    # The setting columns that take more than one value here.
    varied: list[str]

    @property
    def best(self) -> bool:
        """Whether any setting can win. If so, the first record is the fastest."""
        return bool(self.records[0]["best"])

    @property
    def measured(self) -> list[ResultRecord]:
        return [r for r in self.records if r["status"] == "ok" and r["samples_per_s"]]

    @property
    def recommended(self) -> list[ResultRecord]:
        """None, one, or one with shuffling and then one without."""
        return sorted((r for r in self.records if r["recommended"]), key=lambda r: not r["shuffle"])

    def tied_with(self, record: ResultRecord) -> list[ResultRecord]:
        """The settings that cannot be told from the fastest of those that shuffle as this one does."""
        return [r for r in self.records if r["tied"] and r["shuffle"] == record["shuffle"]]

    @property
    def naming_columns(self) -> list[str]:
        """The setting columns that name one of these settings."""
        return [name for name in SETTING if name in ("batch_size", "num_workers", *self.varied)]

    def starring(self, star: ResultRecord | None) -> "Group":
        """Recommend this one of the records, and no other."""
        return replace(
            self, records=[{**r, "recommended": r is star, "tied": r is star} for r in self.records]
        )


def split(results: pd.DataFrame, metric: str = "samples_per_s") -> list[Group]:
    """Summarize results and split them into groups that may not be pooled."""
    members = collapse(results, metric)
    differing = [name for name in _CONDITIONS if len({records[0][name] for records in members}) > 1]
    return [
        Group(
            list(records),
            name=" · ".join(filter(None, (_condition(records[0], name) for name in differing))),
            shared=" · ".join(
                _condition(records[0], name)
                for name in _CONDITIONS
                if name not in differing and (name, records[0][name]) not in _UNMENTIONED
            ),
            varied=[name for name in SETTING if _varies(records, name)],
        )
        for records in members
    ]


def setting_of(record: ResultRecord) -> Setting:
    return Setting(**{name: record[name] for name in OPTIONS})


def describe(record: ResultRecord, names: Iterable[str]) -> str:
    """Part of a setting as keywords: `batch_size=64, num_workers=2`."""
    return ", ".join(f"{name}={record[name]}" for name in names if record[name] is not None)


def _condition(record: ResultRecord, name: str) -> str:
    if name == "device":
        return f"on {record[name]}"
    if name == "ranks":
        return plural(record[name], "rank")
    if name == "run":
        return "" if record[name] is None else f"run {record[name]}"
    if name == "step":
        return "no step" if record[name] == "none" else f"step: {record[name]}"
    return str(record[name])


def _varies(records: Sequence[ResultRecord], name: str) -> bool:
    return len({r[name] for r in records if r["num_workers"] or not OPTIONS[name].needs_workers}) > 1


def ratio_sentences(groups: Sequence[Group]) -> list[str]:
    """Set each group against the first that is like it, and say which runs were joined or parted."""
    timed, sentences = [group for group in groups if group.best], []
    for place, group in enumerate(timed):
        if baseline := _baseline(group, timed[:place]):
            sentences.append(_against(group, baseline))
    if any(group.records[0]["run"] is not None for group in groups):
        sentences.append(APART)
    for group in (group for group in groups if group.records[0]["runs"] > 1):
        name = group.name or group.records[0]["dataset"]
        sentences.append(
            f"{group.records[0]['runs']:,} runs of {name} are joined, as nothing shows that they differ."
        )
    return sentences


def _baseline(group: Group, earlier: Sequence[Group]) -> Group | None:
    """Return the first group with the same step and dataset, or else the same step.

    But a dataset of a named run, such as "after: val", is set only against itself.
    """

    def named(each: Group) -> tuple[str, str, str]:
        return str(each.records[0]["dataset"]).rpartition(RUN_NAME_END)

    alike = [each for each in earlier if each.records[0]["step"] == group.records[0]["step"]]
    same = [each for each in alike if named(each)[-1] == named(group)[-1]]
    others = [each for each in alike if not (named(each)[0] or named(group)[0])]
    return next(iter(same + others), None)


def _against(group: Group, baseline: Group) -> str:
    new, old = (each.records[0]["samples_per_s"] for each in (group, baseline))
    said = (
        f"{group.name} is {_times(new / old)} as fast as {baseline.name} at the best of each "
        f"({number(new)} against {number(old)} samples/s)"
    )
    names = {*group.naming_columns, *baseline.naming_columns, "pin_memory", "shuffle"}
    ours, theirs = _speeds(group, sorted(names)), _speeds(baseline, sorted(names))
    ratios = [ours[each].samples_per_s / theirs[each].samples_per_s for each in ours.keys() & theirs.keys()]
    if not ratios:
        return f"{said}. They share no setting to compare like for like."
    noise = "" if differ(ours, theirs) else ", which is within the noise between runs"
    shared = plural(len(ratios), "shared setting")
    return f"{said}, and {_times(geometric_mean(ratios))} like for like over {shared}{noise}."


def _times(ratio: float) -> str:
    return f"{'1.00' if number(ratio) == '1' else number(ratio)} times"


def _speeds(group: Group, names: Sequence[str]) -> Speeds:
    return {
        tuple(record[name] for name in names): Speed(record["samples_per_s"], record["error"])
        for record in group.measured
    }
