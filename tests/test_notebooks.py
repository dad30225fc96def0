import json
import re
import shutil
import symtable
from pathlib import Path

import numpy as np
import pytest

from tests.ui.photographs import copy_photographs

pytestmark = pytest.mark.notebook

ROOT = Path(__file__).resolve().parents[1]
NOTEBOOKS = ROOT / "notebooks"
TUTORIALS = sorted(NOTEBOOKS.glob("*.ipynb"))
SHIPPED = [*TUTORIALS, *sorted(NOTEBOOKS.glob("benchmarks/*.ipynb"))]
CHART = "application/vnd.plotly.v1+json"
PICTURES = {"image/png", "image/jpeg"}
LOCAL_PATH = re.compile(r"""(?:^|[\s"'(=>])(?:/(?:home|Users|root|tmp|var|opt|work|usr|mnt)/|[A-Z]:\\)""")

# What makes each tutorial quick. Paths are relative to the notebook, and `workplace` makes them.
SMALL = {
    "01_explore": {"DATA": "photos", "BATCH_SIZES": [2, 4], "WORKERS": [0, 1]},
    "02_tune": {"DATA": "photos", "BATCH_SIZE": 2, "BUDGET_S": 8, "CHECK_SAMPLES": 4},
    "03_in_memory": {"ROWS": 300, "BATCH_SIZES": [10, 100], "REPEATS": 3},
    "04_samplers": {"DATA_SIZE": 999, "BATCH_SIZES": [4, 64], "REPEATS": 3},
    "05_criteo": {"SYNTHETIC_ROWS": 2000, "BATCH_SIZES": [16, 128], "STEPS": 10},
    "06_share": {"DATA": "rows.npy", "BATCH_SIZES": [8], "WORKERS": [0], "COMPARE_S": 2},
    "07_watch": {"DATA": "photos", "BATCH_SIZE": 4, "EPOCHS": 1, "BUDGET_S": 5},
    "08_cluster": {"DATA": "rows.npy", "WORKERS": [0]},
    "09_faster": {"DATA": "photos", "BATCH_SIZE": 2, "BUDGET_S": 8},
}
OWN_LOADER = """
import torch
DATA = torch.utils.data.TensorDataset(torch.rand(96, 3, 32, 32), torch.arange(96))
DATA = torch.utils.data.DataLoader(DATA, batch_sampler=torch.arange(96).view(24, 4).tolist())
"""


def each(paths):
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.relative_to(NOTEBOOKS).as_posix())


def read(path):
    return json.loads(path.read_text("utf-8"))


def code_cells(path):
    return [cell for cell in read(path)["cells"] if cell["cell_type"] == "code"]


def outputs(path):
    return [output for cell in code_cells(path) for output in cell["outputs"]]


def charts(path):
    return [output["data"] for output in outputs(path) if CHART in output.get("data", {})]


def with_a_second_pass(path, target):
    """Copy a notebook, and have it run once more: on a loader, if it takes data."""
    notebook = read(path)
    cells = [cell for cell in notebook["cells"] if cell["cell_type"] == "code"]
    first = next(at for at, cell in enumerate(cells) if "parameters" in cell["metadata"].get("tags", ())) + 1
    again = cells[first:]
    if "DATA = None" in path.read_text("utf-8"):
        again = [{**cells[first], "source": OWN_LOADER}, *again]
    notebook["cells"] += [{**cell, "id": f"again-{at}"} for at, cell in enumerate(again)]
    target.write_text(json.dumps(notebook), "utf-8")
    return target


def globals_read(scope):
    own = {name.get_name() for name in scope.get_symbols() if name.is_global() and name.is_referenced()}
    return own.union(*map(globals_read, scope.get_children()))


def texts(value):
    """Every string in a notebook's JSON but its pictures."""
    if isinstance(value, dict):
        return [text for key, item in value.items() if key not in PICTURES for text in texts(item)]
    if isinstance(value, list):
        return [text for item in value for text in texts(item)]
    return [value] if isinstance(value, str) else []


def set_up_cell(path):
    (source,) = (source for cell in code_cells(path) if "%pip" in (source := "".join(cell["source"])))
    return source


@pytest.fixture
def workplace(tmp_path, monkeypatch):
    """A copy of the notebooks' surroundings, with other data to run on."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # several may make a step 100 times as slow on a busy machine
    shutil.copytree(ROOT / "data", tmp_path / "data")
    folder = copy_photographs(tmp_path / "notebooks" / "photos").parent
    np.save(folder / "rows.npy", np.zeros((2000, 4), np.float32))
    return folder


@each(SHIPPED)
def test_a_stored_notebook_was_run_whole_and_is_clean(path):
    cells = code_cells(path)
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    assert outputs(path)
    assert not [output for output in outputs(path) if "ename" in output or output.get("name") == "stderr"]
    assert all(chart.keys() & PICTURES for chart in charts(path))
    assert not [each for each in texts(outputs(path)) if "<script" in each]
    assert "application/vnd.jupyter.widget" not in path.read_text("utf-8")
    assert not [text for text in texts(read(path)) if LOCAL_PATH.search(text)]
    assert path.stat().st_size < 1_000_000


@each(SHIPPED)
def test_a_notebook_has_one_parameters_cell(path):
    assert sum("parameters" in cell["metadata"].get("tags", ()) for cell in code_cells(path)) == 1


@each(TUTORIALS[1:])
def test_every_tutorial_has_the_same_set_up_cell(path):
    assert set_up_cell(path) == set_up_cell(TUTORIALS[0])


def test_the_set_up_cell_installs_only_a_missing_kit_and_only_from_the_named_source(monkeypatch):
    installs = []

    def run(source):
        cell = set_up_cell(TUTORIALS[0]).replace('SOURCE = ""', f"SOURCE = {source!r}")
        exec(re.sub(r"%pip (.*)", r"pip(f'\1')", cell), {"pip": installs.append})

    run("my kit.whl")
    assert not installs
    monkeypatch.setattr("importlib.util.find_spec", lambda _: None)
    with pytest.raises(RuntimeError, match="Set SOURCE"):
        run("")
    run("my kit.whl")
    assert installs == ['install --quiet "my kit.whl"']


@each(TUTORIALS)
def test_any_cell_may_run_again_as_no_later_one_replaces_what_it_uses(path):
    needed = set()
    for cell in code_cells(path)[1:]:
        scope = symtable.symtable("".join(cell["source"]), path.name, "exec")
        assigned = {name.get_name() for name in scope.get_symbols() if name.is_assigned()}
        assert not assigned & needed
        needed |= globals_read(scope) - assigned


@each(TUTORIALS)
@pytest.mark.slow
def test_a_tutorial_runs_on_other_data_and_again_on_a_batch_sampler(path, workplace):
    import papermill

    parameters = SMALL[path.stem]
    assert set(parameters) <= set(papermill.inspect_notebook(str(path)))
    executed = workplace / path.name
    twice = with_a_second_pass(path, workplace / "twice.ipynb")
    papermill.execute_notebook(twice, executed, parameters, cwd=workplace, progress_bar=False)
    drawn = [chart[CHART] for chart in charts(executed)]
    assert any(each.get("data", {}).keys() & PICTURES for each in outputs(executed))
    assert CHART not in json.dumps(read(executed)["metadata"])
    assert not [each for each in outputs(executed) if "0%|" in "".join(texts(each)).replace("100%|", "")]
    assert all(any(trace.get("x") or trace.get("y") for trace in chart["data"]) for chart in drawn)
    if "DATA" in parameters and path.stem != "07_watch":  # which names a loader by its variable
        assert parameters["DATA"] in " ".join(texts(outputs(executed)))


@pytest.mark.slow
def test_the_interrupt_that_the_watch_tutorial_invites_ends_with_the_card(workplace):
    from jupyter_client.manager import start_new_kernel

    cells = ["".join(cell["source"]) for cell in code_cells(NOTEBOOKS / "07_watch.ipynb")]
    training = next(at for at, cell in enumerate(cells) if "dlkit.watch()" in cell)
    stepping = "EPOCHS = 10**6\noptimizer.register_step_post_hook(lambda *_: print('stepped', flush=True))"
    manager, client = start_new_kernel(cwd=workplace)
    messages = []

    def receive(message):
        messages.append(message)
        if [each["msg_type"] for each in messages].count("stream") == 3 and message["msg_type"] == "stream":
            manager.interrupt_kernel()

    try:
        for cell in [*cells[:training], stepping]:
            assert client.execute_interactive(cell, output_hook=id, timeout=120)["content"]["status"] == "ok"
        client.execute_interactive(cells[training], output_hook=receive, timeout=120)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    last = {message["msg_type"]: message["content"] for message in messages}
    assert "error" not in last
    assert "The loop waited for data" in last["execute_result"]["data"]["text/html"]
