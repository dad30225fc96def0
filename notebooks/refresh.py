"""Execute notebooks in place, and store them as they are shipped.

    python notebooks/refresh.py                 the tutorials
    python notebooks/refresh.py NOTEBOOK...     the ones named

Each chart gets a PNG, for viewers that run no JavaScript. Widgets, progress bars and this machine's
folders are taken out. A notebook that fails is left as it was. It needs the `test` extra, and Chrome or
Chromium.
"""

import argparse
import base64
import json
import re
import sys
import tempfile
from itertools import chain
from pathlib import Path

import nbformat
import plotly.io
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError

HERE = Path(__file__).resolve().parent
CHART = "application/vnd.plotly.v1+json"
WIDGET = "application/vnd.jupyter.widget-view+json"
CHART_WIDTH = 700  # JupyterLab shows a stored picture unscaled, and crops one that is too wide
KERNEL = {"display_name": "Python 3", "language": "python", "name": "python3"}

# A text bar redraws itself after each carriage return.
PROGRESS_BAR = re.compile(r"\r(?!\n)[^\r\n]*\n?")
# A chart inside HTML, with the script that draws it.
EMBEDDED = re.compile(
    r'<div class="dlkit-chart".*?<script type="application/json">(.*?)</script>.*?</script>', re.DOTALL
)
LIBRARY = re.compile(r'<script class="dlkit-library">.*?</script>', re.DOTALL)


def refresh(path: Path) -> None:
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(
        notebook,
        kernel_name=KERNEL["name"],
        timeout=None,
        record_timing=False,
        store_widget_state=False,
        resources={"metadata": {"path": str(path.parent)}},
    ).execute()
    tidy(notebook)
    path.write_text(without_local_paths(nbformat.writes(notebook)) + "\n", encoding="utf-8", newline="\n")


def tidy(notebook: nbformat.NotebookNode) -> None:
    notebook.metadata = {"kernelspec": KERNEL, "language_info": {"name": "python"}}
    for cell in notebook.cells:
        cell.metadata = {name: value for name, value in cell.metadata.items() if name in ("tags", "jupyter")}
        if cell.cell_type != "code":
            continue
        kept = []
        for output in chain.from_iterable(map(with_charts_apart, cell.outputs)):
            if output.output_type == "stream":
                output.text = PROGRESS_BAR.sub("", output.text)
                if not output.text.strip():
                    continue
            elif WIDGET in output.get("data", {}) or output.get("metadata", {}).get("progress_bar"):
                continue
            elif CHART in output.get("data", {}):
                add_picture(output)
            kept.append(output)
        cell.outputs = kept


def with_charts_apart(output: nbformat.NotebookNode) -> list[nbformat.NotebookNode]:
    """Move embedded charts into outputs of their own, which need no copy of the chart library."""
    if not (html := output.get("data", {}).get("text/html")):
        return [output]
    html = LIBRARY.sub("", html)
    charts = [
        nbformat.v4.new_output("display_data", {CHART: json.loads(each)}) for each in EMBEDDED.findall(html)
    ]
    output.data["text/html"] = EMBEDDED.sub("", html).replace('<div class="main"></div>', "")
    return [output, *charts] if html else []


def add_picture(output: nbformat.NotebookNode) -> None:
    chart = output.data[CHART]
    figure = {"data": chart["data"], "layout": chart["layout"]}
    width, height = figure["layout"].get("width", CHART_WIDTH), figure["layout"].get("height", 450)
    picture = plotly.io.to_image(figure, format="png", width=width, height=height, validate=False)
    output.data = {CHART: chart, "image/png": base64.b64encode(picture).decode()}


def without_local_paths(text: str) -> str:
    stand_ins = {HERE.parent: "..", Path(sys.prefix): "<python>", Path(tempfile.gettempdir()): "<temp>"}
    stand_ins[Path.home()] = "~"
    for folder, stand_in in sorted(stand_ins.items(), key=lambda item: -len(str(item[0]))):
        # A picture's base64 may spell a short path by chance, but only in the middle of a word.
        pattern = rf"(?:(?<![\w+/])|(?<=\\n)){re.escape(json.dumps(str(folder))[1:-1])}(?!\w)"
        text = re.sub(pattern, stand_in, text) if folder.name else text
    return text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("notebooks", nargs="*", type=Path, metavar="NOTEBOOK")
    paths = parser.parse_args().notebooks or sorted(HERE.glob("[0-9]*.ipynb"))
    if missing := [path for path in paths if not path.is_file()]:
        parser.error(f"there is no notebook {missing[0]}")
    for path in paths:
        print(f"Running {path.name}", flush=True)
        try:
            refresh(path)
        except CellExecutionError as error:
            sys.exit(f"{path.name} failed, and was left as it was.\n{error}")


if __name__ == "__main__":
    main()
