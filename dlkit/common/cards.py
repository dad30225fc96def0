"""Cards and tables, each rendered once as HTML and once as text. What they are given is always escaped.

A notebook's export shows all but a few tags as text, among them `style`, `p`, `br` and `th`. So the HTML
keeps to those few, and each element carries its own style.
"""

import re
import textwrap
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from html import escape
from typing import Any, NamedTuple

TEXT_WIDTH, BAR_WIDTH = 100, 40  # characters, in a card's plain-text form

# Shared with the charts. All are of middling lightness or translucent, to suit light and dark pages.
GRID = "rgba(128, 136, 148, 0.2)"
ACCENT = "#3580dd"
BEST = "#f59e0b"
FAILED = "#e5484d"
ADDED = "#30a46c"

_STYLES = {
    "dlkit": "line-height:1.45;overflow-wrap:anywhere",
    "words": "margin:0 0 6px;text-align:left",
    "cards": "display:flex;flex-wrap:wrap;gap:12px;margin:4px 0 10px",
    "card": "flex:1 1 260px;min-width:0;box-sizing:border-box;max-width:890px;padding:10px 14px;"
    f"border:1px solid {GRID};border-radius:8px",
    "code": "margin:8px 0 2px;padding:8px 10px;border-radius:6px;background:rgba(128,136,148,0.12);"
    "font-size:12px;line-height:1.4;white-space:pre-wrap;user-select:all;overflow-wrap:normal;"
    "word-break:normal;overflow:auto",
    "indented": "white-space:pre",
    "folded": "max-height:5.6em",
    "headline": "font-size:1.15em",
    "heading": "margin-top:10px",
    "facts": "display:flex;flex-wrap:wrap;gap:6px 32px;margin:8px 0",
    "star": f"color:{BEST}",
    "bad": f"color:{FAILED}",
    "quiet": "opacity:0.72;font-size:0.92em",
    "remark": f"padding-left:8px;border-left:3px solid {GRID};font-size:0.92em",
    "scroll": "max-height:420px;overflow:auto;margin:6px 0 12px",
    "figures": "border-collapse:collapse;table-layout:auto;width:100%;margin:0;font-size:12px;"
    "font-variant-numeric:tabular-nums;overflow-wrap:normal;text-align:right",
    "row": f"border-bottom:1px solid {GRID};vertical-align:top",
    "left": "text-align:left;max-width:none",
    "unbroken": "white-space:nowrap",
    "listing": "margin:4px 0 8px;font-size:12px",
    "listed": "display:flex;gap:8px;padding:1px 0 1px 5px;border-left:3px solid transparent",
    "kept": f"border-color:{ACCENT};background:{ACCENT}1a",
    "time": "flex:0 0 clamp(36px,14%,110px);padding-left:3px;height:1.45em;"
    "font-variant-numeric:tabular-nums;white-space:nowrap",
    "mark": "flex:0 0 50px;opacity:0.72;white-space:nowrap",
    "source": "flex:1 1 0;min-width:0;font-family:ui-monospace,Menlo,Consolas,monospace",
    "title": "flex:1 1 0;min-width:0;opacity:0.72",
}


def tag(name: str, classes: str, html: str, style: str = "") -> str:
    """Wrap HTML in an element that has the styles of its classes."""
    style = ";".join(filter(None, [*map(_STYLES.get, classes.split()), style]))
    attributes = "".join(
        f' {each}="{value}"' for each, value in (("class", classes), ("style", style)) if value
    )
    return f"<{name}{attributes}>{html}</{name}>"


class Cell(NamedTuple):
    """A value in a table that needs a style of its own, or a mark after it."""

    text: str
    classes: str = ""
    mark: str = ""


@dataclass(frozen=True)
class CardTable:
    """Columns of words, then columns of figures. A value of None is left blank."""

    words: Sequence[str]
    figures: Sequence[str]
    rows: Sequence[Sequence[object]]

    def html(self) -> str:
        rows = "".join(self._row_html(row, is_heading=not place) for place, row in enumerate(self._cells()))
        return tag(
            "div", "scroll", tag("table", "figures", rows).replace("<table", '<table cellpadding="5"', 1)
        )

    def text(self) -> str:
        rows = [[" ".join(f"{each.text} {each.mark}".split()) for each in row] for row in self._cells()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        pads = [str.ljust] * len(self.words) + [str.rjust] * len(self.figures)
        padded = (
            [pad(text, width) for pad, text, width in zip(pads, row, widths, strict=True)] for row in rows
        )
        return "\n".join("  ".join(row).rstrip() for row in padded)

    def _cells(self) -> list[list[Cell]]:
        return [list(map(_as_cell, row)) for row in ([*self.words, *self.figures], *self.rows)]

    def _row_html(self, row: Sequence[Cell], *, is_heading: bool) -> str:
        html = ""
        for place, (text, own, mark) in enumerate(row):
            content = f"<b>{escape(text)}</b>" if is_heading else escape(text)
            if mark:
                content += "&nbsp;" + tag("span", "star", escape(mark))
            html += tag("td", f"left {own}".strip() if place < len(self.words) else own, content)
        return tag("tr", "row", html)


def _as_cell(value: object) -> Cell:
    if isinstance(value, Cell):
        return value
    return Cell("" if value is None else str(value))


class Bar(NamedTuple):
    name: str
    value: float
    words: str  # the value as it is written


@dataclass(frozen=True)
class Chart:
    """A plotly figure, and the bars that stand for it in a terminal."""

    draw: Callable[[], Any]
    bars: Sequence[Bar] = ()

    def text(self) -> str:
        rows = [(bar.name, "#" * round(BAR_WIDTH * self._share(bar)), bar.words) for bar in self.bars]
        return CardTable(["", ""], [""], rows).text().lstrip("\n")

    def _share(self, bar: Bar) -> float:
        return bar.value / (max(each.value for each in self.bars) or 1)


class ListedLine(NamedTuple):
    """A line of code, or the title of some if it has no share."""

    text: str
    depth: int
    share: float | None = None
    mark: str = ""
    is_kept: bool = False


@dataclass(frozen=True)
class Listing:
    """Code, with a bar for the time of each line."""

    lines: Sequence[ListedLine]

    def html(self) -> str:
        rows, most = [], max(each.share or 0 for each in self.lines)
        for text, depth, share, mark, is_kept in self.lines:
            colour, width = BEST if share == most else ACCENT, f"{(share or 0) / (most or 1):.0%}"
            bar = f"background:linear-gradient(90deg,{colour}88 {width},transparent {width})"
            indent = f"padding-left:min({depth * 12}px,{depth * 2}%)"
            parts = [
                tag("span", "time", f"{_percent(share)} ", bar),
                tag("span", "mark", f"{escape(mark)} "),
                tag("span", "title" if share is None else "source", escape(text), indent),
            ]
            rows.append(tag("div", "listed kept" if is_kept else "listed", "".join(parts)))
        return tag("div", "listing", "".join(rows))

    def text(self) -> str:
        rows = []
        for text, depth, share, mark, is_kept in self.lines:
            bar, rule = "#" * round(10 * (share or 0)), "|" if is_kept else " "
            margin = f"{_percent(share):>4} {bar:<10} {mark:<7} {rule} "
            rows.append(
                margin
                + "  " * depth
                + textwrap.shorten(text, max(40, TEXT_WIDTH + 20 - len(margin) - 2 * depth))
            )
        return "\n".join(rows)


def _percent(share: float | None) -> str:
    return f"{share:.0%}" if share and share >= 0.005 else ""


@dataclass(frozen=True, kw_only=True)
class Card:
    """An answer. Its fields stand in this order, and those that are empty are left out.

    In `sentences` and `notes`, what stands between backticks is code.
    """

    label: str = ""  # what it is about, where several cards stand together
    starred: bool = False
    headline: str = ""
    sentences: Sequence[str] = ()
    aside: str = ""  # in smaller type
    facts: Sequence[tuple[str, str]] = ()
    notes: Sequence[str] = ()
    listing: Listing | None = None
    code: str = ""
    table: CardTable | None = None
    figure: Chart | None = None  # on a page it stands below the frame
    parts: Sequence["Card"] = ()  # each under a lesser headline

    def html(self) -> str:
        """Render the inside of the frame. Only the first code is shown whole, so that it is quick to read."""
        first = next((each for each in (self, *self.parts) if each.code), None)
        return self.own_html("headline", folded=False) + "".join(
            part.own_html("heading", folded=part is not first) for part in self.parts
        )

    def text(self) -> str:
        blocks = [
            "\n".join(map(_wrapped, filter(None, [self.label, self.headline, *self.sentences, self.aside]))),
            "\n".join(f"  {name:<12}{value}" for name, value in self.facts),
            "\n".join(_wrapped(f"- {note}", "  ") for note in self.notes),
            self.listing.text() if self.listing else "",
            self.code,
            self.table.text() if self.table else "",
            self.figure.text() if self.figure else "",
            *(part.text() for part in self.parts),
        ]
        return "\n\n".join(filter(None, blocks))

    def reworded(self, change: Callable[[str], str]) -> "Card":
        """Return the card with its prose changed."""
        return replace(
            self,
            headline=change(self.headline),
            sentences=list(map(change, self.sentences)),
            notes=list(map(change, self.notes)),
            parts=[part.reworded(change) for part in self.parts],
        )

    def own_html(self, headline_class: str, *, folded: bool) -> str:
        html = [label(self.label)]
        if self.headline:
            star = tag("span", "star", "★ ") if self.starred else ""
            html.append(tag("div", f"words {headline_class}", f"<b>{star}{escape(self.headline)}</b>"))
        html += map(_prose, self.sentences)
        if self.aside:
            html.append(paragraph(self.aside, "quiet"))
        if self.facts:
            html.append(_facts(self.facts))
        html += [_prose(note, "remark") for note in self.notes]
        if self.listing:
            html.append(self.listing.html())
        if self.code:
            html.append(_code(self.code, folded=folded))
        if self.table:
            html.append(self.table.html())
        return "".join(html)


class ShownAsCard(ABC):
    """A result that shows as its card, in a cell and in a terminal."""

    @abstractmethod
    def _repr_card_(self) -> Card: ...

    def __repr__(self) -> str:
        return self._repr_card_().text()

    def _repr_html_(self) -> str:
        return block(framed(self._repr_card_()))


def block(*html: str) -> str:
    """Make fragments ready to show. The `ignore` classes keep MathJax off users' dollar signs."""
    return tag("div", "dlkit tex2jax_ignore mathjax_ignore", "".join(html))


def framed(*cards: Card) -> str:
    """Render cards side by side where there is room."""
    return tag("div", "cards", "".join(tag("div", "card", card.html()) for card in cards)) if cards else ""


def paragraph(text: str, classes: str = "") -> str:
    return tag("div", f"words {classes}".strip(), escape(text))


def label(text: str) -> str:
    return tag("div", "words", f"<b>{escape(text)}</b>") if text else ""


def _facts(pairs: Iterable[tuple[str, str]]) -> str:
    each = (f"<div>{tag('div', 'quiet', escape(name))}{escape(value)}</div>" for name, value in pairs)
    return tag("div", "facts", "".join(each))


def _prose(text: str, classes: str = "") -> str:
    return tag("div", f"words {classes}".strip(), re.sub(r"`([^`]+)`", r"<code>\1</code>", escape(text)))


def _code(code: str, *, folded: bool) -> str:
    """A call wraps at its spaces, but code whose indentation matters scrolls."""
    text = escape(code)
    if code.startswith("--- "):  # a diff
        for sign, colour in (("+", ADDED), ("-", FAILED)):
            text = re.sub(
                rf"(?m)^[{sign}](?![{sign}]{{2}} ).*",
                rf'<span style="background:{colour}33">\g<0></span>',
                text,
            )
    classes = {"code": True, "indented": ":\n" in code, "folded": folded}
    return tag("pre", " ".join(filter(classes.get, classes)), text)


def _wrapped(text: str, indent: str = "") -> str:
    """Wrap lines, but not inside the code between backticks."""
    joined = re.sub(r"`[^`]+`", lambda code: code[0].replace(" ", "\0"), text)
    lines = textwrap.fill(joined, TEXT_WIDTH, subsequent_indent=indent, break_long_words=False)
    return lines.replace("\0", " ")
