"""Results as the cards and tables that the explorer and the report both show."""

from collections.abc import Callable, Sequence
from html import escape

from dlkit.common.cards import Card, CardTable, Cell, framed, label, paragraph, tag
from dlkit.common.notes import BAD_DATA_MARK, NON_BLOCKING, per_rank
from dlkit.common.setting import AXES, OPTIONS
from dlkit.common.words import number, plural
from dlkit.plot.metrics import METRICS
from dlkit.results.groups import Group, describe, ratio_sentences, setting_of
from dlkit.results.records import ResultRecord, grouped

_MOST_SETTINGS_NAMED = 3


def best_settings(groups: Sequence[Group], amend: Callable[[Card, ResultRecord], Card] | None = None) -> str:
    """A card for each recommended setting, which `amend` may add to."""
    cards = []
    for group in groups:
        if not group.recommended:
            cards.append(_no_card(group))
        for record in group.recommended:
            card = _card(group, record)
            cards.append(amend(card, record) if amend else card)
    return framed(*cards)


def ratios(groups: Sequence[Group]) -> str:
    """How many times as fast each group is as the first; empty for one group."""
    sentences = ratio_sentences(groups)
    return framed(Card(sentences=sentences)) if sentences else ""


def settings_table(groups: Sequence[Group]) -> str:
    """Every setting with its figures: the recommended, and then the fastest first."""
    return "".join(label(group.name) + settings_of(group).html() for group in groups)


def notes(groups: Sequence[Group], *, failures: bool) -> str:
    """Each distinct note once, of the settings that failed or of those that did not; empty if none."""
    parts = []
    for group in groups:
        noted = [r for r in group.records if (r["status"] != "ok") == failures and (failures or r["note"])]
        alike = grouped(noted, "status", "note")
        if alike:
            parts.append(label(group.name))
        for (status, note), records in alike.items():
            head = tag("b", _status(status).classes, escape(status)) + " " + escape(_some(group, records))
            parts.append(tag("div", "words remark", head + paragraph(note or "")))
    return "".join(parts)


def _no_card(group: Group) -> Card:
    first = next((r for r in group.records if BAD_DATA_MARK in (r["note"] or "")), group.records[0])
    why = f"{first['status']}: {first['note'] or ''}"
    return Card(label=group.name, headline="No setting can be recommended", sentences=[why])


def _card(group: Group, chosen: ResultRecord) -> Card:
    setting, caveats = setting_of(chosen), [chosen["note"]]
    if chosen["ranks"] > 1:
        workers = plural(setting.num_workers, "worker")
        caveats.append(f"That is {workers} per rank. {per_rank(chosen['ranks'])}")
    if setting.pin_memory:
        caveats.append(str(NON_BLOCKING))
    unusual = [
        name
        for name in AXES
        if setting.num_workers
        and chosen[name] not in (None, OPTIONS[name].usual)
        and OPTIONS[name].needs_workers
    ]
    names = [name for name in OPTIONS if name in (*group.naming_columns, *unusual)]
    speed = METRICS["samples_per_s"].format(chosen["samples_per_s"])
    if len(group.recommended) > 1:
        speed += ", shuffled" if setting.shuffle else ", not shuffled"
    return Card(
        label=group.name,
        starred=True,
        headline=speed,
        sentences=[describe(chosen, names)],
        aside=_standing(group, chosen),
        notes=list(filter(None, caveats)),
    )


def _standing(group: Group, chosen: ResultRecord) -> str:
    rivals = [record for record in group.measured if record["shuffle"] == chosen["shuffle"]]
    if len(rivals) == 1:
        return "The only setting measured."
    tied = group.tied_with(chosen)
    if len(tied) == 1 and chosen is not rivals[0]:
        return f"Of {len(rivals):,} settings measured, those with a higher rate have a longer epoch."
    if len(tied) == 1:
        sure = chosen["repeats"] > 1 or not chosen["note"]
        fastest = f"The fastest of {len(rivals):,} settings measured"
        return f"{fastest}, by more than the noise." if sure else f"{fastest}."
    fastest = METRICS["samples_per_s"].format(tied[0]["samples_per_s"])
    said = f"The cheapest of {len(tied):,} settings that cannot be told apart, up to {fastest}."
    return f"{said} More repeats may separate them." if chosen["repeats"] < 3 else said


def settings_of(group: Group) -> CardTable:
    names = [
        name for name in group.naming_columns if any(record[name] is not None for record in group.records)
    ]
    shown = ("samples_per_s", "epoch_s", "first_batch_s", "cpu_cores", "memory_mb")
    repeated = any(record["spread"] is not None for record in group.records)
    rows = []
    for record in sorted(group.records, key=lambda record: not record["recommended"]):
        figures = [None if record[name] is None else number(record[name]) for name in shown]
        if repeated:
            figures.append(None if record["spread"] is None else f"{record['spread']:.0%}")
        status = _status(record["status"])
        if record["tied"]:
            status = Cell("ok", mark="★" if record["recommended"] else "tied")
        rows.append([status, figures[0], *(record[name] for name in names), *figures[1:]])
    speed, *others = (METRICS[name].axis_title for name in shown)
    return CardTable(["Status"], [speed, *names, *others, *(["Spread"] if repeated else [])], rows)


def _status(status: str) -> Cell:
    return Cell(status, "" if status in ("ok", "skipped") else "bad")


def _some(group: Group, records: Sequence[ResultRecord]) -> str:
    if len(records) == len(group.records) > 1:
        return f"at all {len(records):,} settings"
    named = [describe(record, group.naming_columns) for record in records[:_MOST_SETTINGS_NAMED]]
    if rest := records[_MOST_SETTINGS_NAMED:]:
        named.append(f"and {len(rest):,} more")
    return f"at {'; '.join(named)}"
