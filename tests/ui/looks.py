"""What a reader would frown at, found in a real browser."""

import time

_FAULTS = """() => {
  const faults = [], area = each => each.getBoundingClientRect();
  for (const plot of [...document.querySelectorAll('.js-plotly-plot')].filter(each => each.offsetWidth)) {
    const frame = area(plot);
    const texts = [...plot.querySelectorAll('svg text')].filter(t => t.textContent && area(t).width);
    texts.forEach((text, at) => {
      const a = area(text);
      if (Math.max(frame.x - a.x, a.right - frame.right, frame.y - a.y, a.bottom - frame.bottom) > 2)
        faults.push(`clipped: ${text.textContent}`);
      for (const other of texts.slice(at + 1)) {
        const b = area(other);
        const across = Math.min(a.right, b.right) - Math.max(a.left, b.left);
        if (across > 1 && Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > 3)
          faults.push(`overprinted: ${text.textContent} | ${other.textContent}`);
      }
    });
    if (plot._fullLayout.dragmode) faults.push('a swipe zooms');
  }
  for (const each of document.querySelectorAll('.dlkit-chart, .card, .jupyter-button, .widget-inline-hbox'))
    if (area(each).right > innerWidth) faults.push(`too wide: ${each.className}`);
  return faults;
}"""


def faults(page):
    """Those that are left once the page has had time to settle."""
    deadline = time.monotonic() + 20
    while (found := page.evaluate(_FAULTS)) and time.monotonic() < deadline:
        page.wait_for_timeout(200)
    return found
