"""The HTML that the explorer and the report both show. Every user's word goes through `escape`."""

from collections.abc import Iterable, Sequence
from html import escape

from dlkit.common.setting import OPTIONS
from dlkit.common.words import number
from dlkit.plot import theme
from dlkit.plot.metrics import METRICS
from dlkit.results.groups import Group, Record, describe
from dlkit.tuning.snippet import loader_code

_MOST_SETTINGS_NAMED = 3
_BEST = '<td class="words">ok&nbsp;<span class="star">★</span></td>'

# Text and page colours are inherited, and the rest are translucent, to suit any theme.
_STYLE = f"""<style>
.dlkit {{ line-height: 1.45; overflow-wrap: anywhere; }}
.dlkit p {{ margin: 0 0 6px; text-align: left; }}
.dlkit .cards {{ display: flex; flex-wrap: wrap; gap: 12px; margin: 4px 0 10px; }}
.dlkit .card {{ flex: 1 1 290px; min-width: 0; padding: 10px 14px; border: 1px solid {theme.GRID};
  border-radius: 8px; }}
.dlkit .card pre {{ margin: 8px 0 0; padding: 8px 10px; border-radius: 6px;
  background: rgba(128, 136, 148, 0.12); font-size: 12px; white-space: pre-wrap; user-select: all; }}
.dlkit .figure {{ font-size: 1.25em; font-weight: 600; }}
.dlkit .star {{ color: {theme.BEST}; }}
.dlkit .bad {{ color: {theme.FAILED}; }}
.dlkit .quiet {{ opacity: 0.72; font-size: 0.92em; }}
.dlkit .scroll {{ max-height: 420px; overflow: auto; margin-bottom: 12px; }}
.dlkit table {{ border-collapse: collapse; table-layout: auto; width: 100%; margin: 0; font-size: 12px;
  font-variant-numeric: tabular-nums; overflow-wrap: normal; }}
.dlkit table th, .dlkit table td {{ padding: 4px 8px; text-align: right; max-width: none;
  border-bottom: 1px solid {theme.GRID}; vertical-align: top; }}
.dlkit table .words {{ text-align: left; }}
.dlkit table td.lines {{ white-space: nowrap; }}
.dlkit table td.long {{ min-width: 220px; overflow-wrap: anywhere; }}
</style>"""


def block(*parts: str) -> str:
    """Fragments made ready to show. The `ignore` classes keep MathJax off users' dollar signs."""
    return f'{_STYLE}<div class="dlkit tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def best_settings(groups: Sequence[Group]) -> str:
    """A card for each group, with its fastest setting as code."""
    return f'<div class="cards">{"".join(_card(group) for group in groups)}</div>'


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


def table(words: Iterable[str], figures: Iterable[str], rows: Iterable[str]) -> str:
    """A table whose columns of words come before its columns of figures."""
    head = "".join(f'<th class="words">{escape(name)}</th>' for name in words)
    head += "".join(f"<th>{escape(name)}</th>" for name in figures)
    body = "".join(f"<tr>{row}</tr>" for row in rows)
    return f'<div class="scroll"><table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div>'


def cell(value: object, classes: str = "") -> str:
    text = "" if value is None else escape(str(value)).replace("\n", "<br>")
    return f'<td class="{classes}">{text}</td>' if classes else f"<td>{text}</td>"


def _card(group: Group) -> str:
    best = group.best
    if best is None:
        first = group.records[0]
        return (
            f'<div class="card">{_name(group)}<p class="figure">No setting can be recommended</p>'
            f'<p><span class="bad">{first["status"]}</span> {escape(first["note"] or "")}</p></div>'
        )
    keywords = {name: best[name] for name, option in OPTIONS.items() if option.keyword}
    code = loader_code(keywords, best["torch_threads"] if "torch_threads" in group.varied else None)
    remarks = [_standing(group, best), best["note"], "Add your own sampler or collate_fn, if you have one."]
    if best["batch_size"] is None:
        remarks[-1] = "If you have a batch_sampler, put it in place of batch_size=None."
    return (
        f'<div class="card">{_name(group)}<p class="figure"><span class="star">★</span> '
        f"{METRICS['samples_per_s'].format(best['samples_per_s'])}</p>"
        f'<p class="quiet">{escape(" ".join(filter(None, remarks)))}</p><pre>{escape(code)}</pre></div>'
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
