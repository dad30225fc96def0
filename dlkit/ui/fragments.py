"""Results as the cards and tables that the explorer and the report both show."""

from collections.abc import Sequence
from html import escape

from dlkit.common.cards import cards, cell, code_block, headline, paragraph, table
from dlkit.common.setting import OPTIONS
from dlkit.common.words import number
from dlkit.plot.metrics import METRICS
from dlkit.results.groups import Group, Record, describe
from dlkit.tuning.snippet import loader_code

_MOST_SETTINGS_NAMED = 3
_BEST = '<td class="words">ok&nbsp;<span class="star">★</span></td>'


def best_settings(groups: Sequence[Group]) -> str:
    """A card for each group, with its fastest setting as code."""
    return cards(*map(_card, groups))


def settings_table(groups: Sequence[Group]) -> str:
    """Every setting with its figures, best first."""
    return "".join(_name(group) + _settings(group) for group in groups)


def notes_table(groups: Sequence[Group], *, failures: bool) -> str:
    """Each distinct note once, of the settings that failed or of those that did not; empty if none."""
    parts = []
    for group in groups:
        alike: dict[tuple[str, str], list[Record]] = {}
        for record in group.records:
            if (record["status"] != "ok") == failures and (failures or record["note"]):
                alike.setdefault((record["status"], record["note"]), []).append(record)
        rows = [
            _status(status) + cell(_some(group, records), "words lines") + cell(note, "words long")
            for (status, note), records in alike.items()
        ]
        if rows:
            parts.append(_name(group) + table(["Status", "Settings", "Note"], [], rows))
    return "".join(parts)


def _card(group: Group) -> str:
    best = group.best
    if best is None:
        first = group.records[0]
        why = f'<p><span class="bad">{first["status"]}</span> {escape(first["note"] or "")}</p>'
        return _name(group) + headline("No setting can be recommended") + why
    keywords = {name: best[name] for name, option in OPTIONS.items() if option.keyword}
    code = loader_code(keywords, best["torch_threads"] if "torch_threads" in group.varied else None)
    remarks = [_standing(group, best), best["note"], "Add your own sampler or collate_fn, if you have one."]
    if best["batch_size"] is None:
        remarks[-1] = "If you have a batch_sampler, put it in place of batch_size=None."
    return (
        _name(group)
        + headline(METRICS["samples_per_s"].format(best["samples_per_s"]), star=True)
        + paragraph(" ".join(filter(None, remarks)), "quiet")
        + code_block(code)
    )


def _standing(group: Group, best: Record) -> str:
    if len(group.records) == 1:
        return "The only setting measured."
    times = f"in {best['repeats']} repeats" if best["repeats"] > 1 else "once, so a narrow lead may be noise"
    return f"The fastest of {len(group.records):,} settings, measured {times}."


def _settings(group: Group) -> str:
    names = [
        name for name in group.naming_columns if any(record[name] is not None for record in group.records)
    ]
    shown = ("samples_per_s", "epoch_s", "first_batch_s", "cpu_cores", "memory_mb")
    repeated = any(record["spread"] is not None for record in group.records)
    rows = []
    for record in group.records:
        figures = [None if record[name] is None else number(record[name]) for name in shown]
        if repeated:
            figures.append(None if record["spread"] is None else f"{record['spread']:.0%}")
        status = _BEST if record["best"] else _status(record["status"])
        rows.append(status + "".join(map(cell, [*(record[name] for name in names), *figures])))
    headings = [*names, *(METRICS[name].axis_title for name in shown), *(["Spread"] if repeated else [])]
    return table(["Status"], headings, rows)


def _status(status: str) -> str:
    return cell(status, "words" if status in ("ok", "skipped") else "words bad")


def _some(group: Group, records: Sequence[Record]) -> str:
    if len(records) == len(group.records) > 1:
        return f"all {len(records):,}"
    lines = [describe(record, group.naming_columns) for record in records[:_MOST_SETTINGS_NAMED]]
    if rest := records[_MOST_SETTINGS_NAMED:]:
        lines.append(f"and {len(rest):,} more")
    return "\n".join(lines)


def _name(group: Group) -> str:
    return f"<p><b>{escape(group.name)}</b></p>" if group.name else ""
