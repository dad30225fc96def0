"""A chart in a page that needs no network. Its picture shows until a script has drawn the chart."""

import json
from functools import cache

import plotly.graph_objects as go
from plotly.offline import get_plotlyjs

from dlkit.common import cards
from dlkit.plot.figure import CONFIG, as_picture

# A chart's text takes the colour of the page's.
CHART_TEXT_STYLE = """.dlkit-chart :is(.infolayer, .xaxislayer-above, .yaxislayer-above) text {
  fill: currentColor !important; fill-opacity: 0.72 !important; }"""

# A chart's text is wrapped for 360 pixels, so in less room it is scaled down.
DRAW = """<script>
document.querySelectorAll(".dlkit-chart").forEach(box => {
  const picture = box.querySelector("img"), plot = document.createElement("div");
  const {data, layout} = JSON.parse(box.querySelector("script").textContent);
  const draw = () => {
    const room = box.clientWidth, width = Math.max(room, 360);
    if (!room || room === Number(box.dataset.room)) return;
    box.dataset.room = room;
    box.style.height = `${layout.height * room / width}px`;
    plot.style.cssText = `width: ${width}px; transform: scale(${room / width}); transform-origin: 0 0`;
    picture.replaceWith(plot);
    Plotly.react(plot, data, {...layout, width}, CONFIG);
  };
  new ResizeObserver(() => requestAnimationFrame(draw)).observe(box);
  draw();
});
</script>""".replace("CONFIG", json.dumps(CONFIG))


def card(shown: cards.Card) -> str:
    """Render a card with its figure."""
    return cards.framed(shown) + (embedded(shown.figure.draw()) if shown.figure else "")


def embedded(figure: go.Figure) -> str:
    """Embed a figure. The page must begin with the `library`, and end with `DRAW`."""
    spec, (data, metadata) = figure.to_json().replace("<", "\\u003c"), as_picture(figure)
    return (
        '<div class="dlkit-chart" style="overflow:hidden"><img alt="Chart" style="max-width:100%" '
        f'width="{metadata["image/png"]["width"]}" src="data:image/png;base64,{data["image/png"]}">'
        f'<script type="application/json">{spec}</script></div>'
    )


@cache
def library() -> str:
    return f"<script>{get_plotlyjs()}</script>"
