"""What the rehearsal and `tune` add to the explorer. No other part of it knows them."""

import math
import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd

from dlkit.common.cards import Card
from dlkit.common.progress import OnProgress
from dlkit.common.setting import AXES, Setting
from dlkit.rehearsal.judging import Objection
from dlkit.rehearsal.names import Change, Names
from dlkit.rehearsal.rehearsal import Offer, Rehearsal
from dlkit.results.columns import CONTEXT
from dlkit.results.groups import Group, setting_of, split
from dlkit.results.records import ResultRecord
from dlkit.results.runs import without
from dlkit.study.plan import Plan
from dlkit.study.study import open_study
from dlkit.tuning.advice import Advice
from dlkit.tuning.conclusion import now_persistent
from dlkit.tuning.tune import Tuning
from dlkit.ui.sources import plan_of

Answers = dict[str, Advice]  # by dataset

SEARCH_S, SEARCH_S_A_REPEAT = 30, 10  # where there is no time limit
_OUTDONE = Card(
    sentences=["The search was not conclusive, and found nothing faster than the starred setting."]
)


@dataclass
class Adviser:
    """The answers of Find best, and the code for each setting's card."""

    names: Mapping[str, Names] = field(default_factory=dict)  # by dataset
    answers: Answers = field(default_factory=dict)
    offers: dict[tuple[str, Setting], Offer | Objection] = field(default_factory=dict)

    @classmethod
    def of(
        cls, given: Mapping[str, Any], datasets: Mapping[str, Any], arguments: Mapping[str, Any]
    ) -> "Adviser":
        """Note how the caller's code refers to each dataset. Call it while that code is on the stack."""
        names = {
            label: Names(
                data, plan_of(data, arguments).workload, None if given[label] is data else given[label]
            )
            for label, data in datasets.items()
        }
        return cls(names)

    def rehearse(self, plan: Plan, settings: Sequence[Setting], stop: threading.Event) -> None:
        # The sweep may have used up the time limit, and no step is run.
        workload = replace(plan.workload, step=None, ranks=1)
        with open_study(replace(plan, workload=workload, budget_s=math.inf), stop) as study:
            own = plan.own.replace(batch_size=settings[0].batch_size)
            rehearsal = Rehearsal(study, self.names[plan.label], own)
            for setting in settings:
                self.offers[plan.label, setting] = rehearsal.offer(Change(setting))

    def find_best(
        self, data: Any, arguments: Mapping[str, Any], stop: threading.Event, on_progress: OnProgress
    ) -> Advice:
        """Tune with a sweep's arguments, but with as many batches as many workers need."""
        budget_s = max(SEARCH_S, SEARCH_S_A_REPEAT * arguments.get("repeats", 1))
        given = {**arguments, "budget_s": arguments.get("budget_s") or budget_s, "max_batches": None}
        return Tuning(data, self.names[arguments["label"]], **given).run(stop, on_progress)

    def with_code(self, card: Card, record: ResultRecord) -> Card:
        """Put the code that passed the rehearsal on a setting's card, or say why there is none."""
        setting = setting_of(record)
        offer = self.offers.get((record["dataset"], setting))
        if offer is None:
            return card
        if isinstance(offer, Objection):
            return replace(card, notes=[f"This setting is not shown to keep your data. {offer}", *card.notes])
        notes = [*card.notes, str(now_persistent())] if setting.persistent_workers else card.notes
        if offer.code.shown:
            return replace(card, sentences=[], notes=[*map(str, offer.notes), *notes], code=offer.code.shown)
        if offer.notes:
            unsafe = "This setting alone is not shown to keep your data. Find best gives a loader that does."
            return replace(card, notes=[unsafe, *notes])
        return replace(card, notes=notes)


@dataclass(frozen=True)
class Advised:
    """Results and advice, as they are shown together."""

    groups: list[Group]
    others: list[Group]  # those whose star is no advice's, and so needs a card
    cards: Mapping[Advice, Card]


def advised(results: pd.DataFrame, advice: Iterable[Advice], metric: str = "samples_per_s") -> Advised:
    """Split results that include the advice's trials, and put the star on each advised setting.

    But a search that reached no conclusion never moves the star to something slower.
    """
    groups, cards, starred = split(results, metric), {}, set()
    for each in advice:
        cards[each] = each._repr_card_()
        if each.results.empty or (place := _place_of(each, groups)) is None:
            continue
        group, own = groups[place], _having(groups[place], vars(each.setting))
        earlier = [] if each.is_conclusive else split(without(results, each.results))
        was = earlier[at].recommended if (at := _place_of(each, earlier)) is not None else []
        old = _having(group, was[0]) if was else None
        if old and old is not own and not (own and own["samples_per_s"] > old["samples_per_s"]):
            groups[place], cards[each] = group.starring(old), _OUTDONE
        else:
            groups[place] = group.starring(own)
            starred.add(place)
    return Advised(groups, [group for place, group in enumerate(groups) if place not in starred], cards)


def _place_of(advice: Advice, groups: Sequence[Group]) -> int | None:
    """Find the latest run under the advice's conditions."""
    trial = advice.results.iloc[0]
    places = [
        at for at, each in enumerate(groups) if all(each.records[0][name] == trial[name] for name in CONTEXT)
    ]
    return places[-1] if places else None


def _having(group: Group, options: Mapping[str, Any]) -> ResultRecord | None:
    """Find a setting that may win. Pinning that the machine could not measure makes no difference."""
    names = [name for name in AXES if name != "pin_memory" or name in group.varied]
    alike = (each for each in group.measured if all(each[name] == options[name] for name in names))
    return next(alike, None) if group.best else None
