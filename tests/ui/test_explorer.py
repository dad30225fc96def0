"""The explorer, driven through its widgets with no browser."""

import os
import re
import signal
import sys
import threading
from types import ModuleType

import numpy as np
import pytest
import torch
from IPython.core.interactiveshell import InteractiveShell
from IPython.display import display
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset

import dlkit
from tests import zoo
from tests.results.frames import failed, frame, grid, row
from tests.routes import until
from tests.ui.panels import Panel, words

pytestmark = pytest.mark.usefixtures("front_end")

QUICK = {"batch_size": [4, 8], "num_workers": 0, "max_batches": 10, "device": "cpu"}


SLOW = zoo.Made(int, length=10_000, wait=0.002)


@pytest.fixture
def colab(monkeypatch):
    monkeypatch.setitem(sys.modules, "google.colab", ModuleType("google.colab"))


@pytest.fixture
def data():
    return TensorDataset(torch.zeros(2000, 2))


def test_widening_a_slider_measures_only_what_is_new_and_narrowing_filters(data):
    panel = Panel(data, **QUICK)
    assert "2 trials to run" in panel.text
    first = panel.explorer.run()
    assert panel["Run"].disabled

    panel["Batch size"].value = (4, 16)
    assert "1 trial to run" in panel.text
    panel.press("Run")
    panel.wait()
    assert panel.explorer.results["batch_size"].tolist() == [4, 8, 16]
    assert panel.explorer.results.head(2).equals(first)
    assert panel.marks("num_workers=0") == [[4, 8, 16]]

    panel["Batch size"].value = (8, 8)
    assert panel.marks("num_workers=0") == [[8]]
    assert "DataLoader(data, batch_size=8, num_workers=0)" in panel.answer
    assert len(panel.explorer.results) == 3


def test_stop_keeps_the_finished_trials_and_run_resumes():
    panel = Panel(SLOW, **{**QUICK, "batch_size": [1, 1024]})
    panel.press("Run")
    until(lambda: len(panel.explorer.results))
    with pytest.raises(RuntimeError, match="measuring already"):
        panel.explorer.run()
    panel.press("Stop")
    panel.wait()
    assert 0 < len(panel.explorer.results) < 11
    assert f"{11 - len(panel.explorer.results)} trials to run" in panel.text
    assert "Stopped" in panel.text
    assert panel["Stop"].disabled
    assert not panel["Run"].disabled


@pytest.mark.usefixtures("colab")
@pytest.mark.slow
def test_in_colab_run_blocks_and_the_chart_is_a_plain_output(data):
    panel = Panel(data, **QUICK)
    panel.press("Run")
    assert len(panel.explorer.results) == 2
    assert "Stop" not in panel
    assert panel.view == panel.saved
    assert "★" in panel.answer
    assert panel.picture


@pytest.mark.skipif(sys.platform == "win32", reason="a process cannot interrupt itself alone there")
@pytest.mark.usefixtures("colab")
def test_in_colab_an_interrupt_stops_every_dataset_and_keeps_the_trials():
    panel = Panel({"a": SLOW, "b": SLOW}, **{**QUICK, "batch_size": [1, 1024]})

    def interrupt():
        until(lambda: len(panel.explorer.results))
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt).start()
    panel.press("Run")
    assert set(panel.explorer.results["dataset"]) == {"a"}
    assert "Stopped" in panel.text


@pytest.mark.slow
def test_the_picker_measures_and_shows_one_dataset_or_all(data):
    panel = Panel({"train": data, "test": data}, **QUICK)
    assert "4 trials to run" in panel.text
    panel["Dataset"].label = "test"
    assert set(panel.explorer.run()["dataset"]) == {"test"}
    panel["Dataset"].index = 0
    assert len(panel.explorer.run()) == 4
    assert panel.marks("train")[0] == panel.marks("test")[0] == [4, 8]


@pytest.mark.slow
def test_folded_options_reach_the_sweep(data):
    panel = Panel(data, **{**QUICK, "batch_size": 4})
    panel["Repeats"].label, panel["Shuffle"].label, panel["Training step"].label = "2", "On", "5 ms a batch"
    found = panel.explorer.run()[["repeat", "shuffle", "step"]].to_numpy().tolist()
    assert found == [[0, True, "0.005 s"], [1, True, "0.005 s"]]


def test_a_loader_starts_at_its_own_setting(data):
    panel = Panel(DataLoader(data, batch_size=48, num_workers=1))
    assert panel["Batch size"].value == (48, 48)
    assert {32, 48, 64} <= set(panel["Batch size"].options)


@pytest.mark.slow
def test_a_batch_sampler_disables_the_batch_size_slider(data):
    panel = Panel(DataLoader(data, batch_sampler=[[0, 1], [2]] * 10), **QUICK)
    assert panel["Batch size"].disabled
    assert panel.explorer.run()["status"].tolist() == ["ok"]
    assert "batch_sampler" in panel.answer


@pytest.mark.parametrize(("accelerator", "trials"), [("cuda", 2), ("mps", 1), (None, 1)])
def test_pinning_is_offered_only_where_it_can_be_measured(data, machine_with, accelerator, trials):
    machine_with(accelerator)
    panel = Panel(data, batch_size=4, num_workers=0)
    assert panel.text.startswith(f"{trials} trial")
    assert panel["Pin memory"].disabled == (trials == 1)


def test_a_path_is_opened_as_a_dataset(tmp_path):
    (tmp_path / "my photos").mkdir()
    Image.new("RGB", (8, 8)).save(tmp_path / "my photos" / "a.png")
    results = dlkit.explore("my photos", **{**QUICK, "batch_size": 1}).run()
    assert results[["dataset", "status"]].to_numpy().tolist() == [["my photos", "ok"]]


@pytest.mark.slow
def test_find_best_gives_advice_at_the_chosen_batch_size(data):
    panel = Panel(data, batch_size=[4, 8], budget_s=15, device="cpu")
    panel.press("Find best")
    panel.wait()
    (advice,) = panel.explorer.advice.values()
    assert advice.settings["batch_size"] == 8
    assert repr(advice)[:20] in panel.answer


@pytest.mark.slow
def test_code_to_paste_loads_the_data_that_was_measured():
    shell, shown = InteractiveShell.instance(), []
    shell.display_pub.publish = lambda data, **_: shown.append(data.get("text/html", ""))
    dataset = list(range(400))
    train_set, collate = dataset[:300], sorted
    explorer = dlkit.explore(train_set, collate_fn=collate, **QUICK)
    results = explorer.run()
    display(explorer)
    assert re.search(r"DataLoader\(\s*train_set,[^)]*collate_fn=collate", "".join(shown))
    assert "DataLoader(" not in Panel(results).answer  # there is no data to run any code on


@pytest.mark.slow
def test_the_cards_code_is_rehearsed_and_mended_or_withheld():
    options = {"batch_size": 4, "num_workers": 2, "max_batches": 6, "device": "cpu"}
    panel = Panel(zoo.OwnGenerator(), **options)
    panel.explorer.run()
    assert "worker_init_fn=partial(reseed, generators=[data.rng])" in panel.answer
    panel = Panel(zoo.Stream(lambda index: np.random.rand(), 10**6, sharded=False), **options)
    panel.explorer.run()
    assert "DataLoader(" not in panel.answer
    assert "each worker may deliver a whole epoch" in panel.answer


@pytest.mark.slow
def test_find_best_gives_no_star_to_data_that_ended_a_trial():
    data = zoo.Made(lambda index: os._exit(1) if index == 1500 else index, 5000)
    panel = Panel(data, batch_size=[4, 512], num_workers=0, max_batches=8, budget_s=90, device="cpu")
    panel.explorer.run()
    panel.do("Find best")
    assert "exited" in panel.answer
    assert "★" not in panel.answer
    assert "Use " not in panel.answer


def test_stopping_find_best_at_once_is_not_an_error():
    panel = Panel(SLOW, batch_size=1024, device="cpu")
    panel.press("Find best")
    until(lambda: not panel["Stop"].disabled)
    panel.press("Stop")
    panel.wait()
    assert "Stopped" in panel.text
    assert not panel.explorer.advice


def test_the_sliders_reach_as_far_as_the_arguments(data):
    panel = Panel(data, batch_size=[4096, 20_000], num_workers=[24, 48], device="cpu")
    assert f"{4 * 3} trials to run" in panel.text


def test_a_choice_that_cannot_run_is_explained_in_the_panel(data):
    panel = Panel(data, sampler=range(100), **QUICK)
    panel["Shuffle"].label = "On"
    assert "cannot be combined with a sampler" in panel.text
    assert panel["Run"].disabled
    panel["Shuffle"].label = "Default"
    assert "sampler" not in panel.text
    assert not panel["Run"].disabled


@pytest.mark.slow
def test_an_error_in_a_run_appears_in_the_panel_and_loses_no_trial(data, monkeypatch):
    def run(_sweep, _stop, on_progress):
        on_progress(frame(row()))
        raise OSError("<b>no</b> room")

    monkeypatch.setattr("dlkit.study.sweep.Sweep.run", run)
    panel = Panel(data, **QUICK)
    panel.press("Run")
    panel.wait()
    assert "OSError: <b>no</b> room" in panel.text
    assert len(panel.explorer.results) == 1
    with pytest.raises(OSError, match="room"):
        panel.explorer.run()


@pytest.mark.slow
def test_results_are_explored_without_measuring():
    results = frame(*grid(), *grid(machine="laptop"), failed(48, 3))
    panel = Panel(results)
    assert "Run" not in panel
    assert panel.explorer.run().equals(results)
    assert panel["Batch size"].options == (4, 16, 48, 64)
    assert "KeyError at index 3" in panel.answer

    panel["View"].label = "Workers"
    assert panel.marks("best") == [[4], [4]]
    panel["Machine"].label = "laptop"
    panel["Workers"].value = (0, 2)
    assert panel.marks("best") == [[2]]
    panel["Metric"].label = "Memory (MiB)"
    assert "Memory by workers" in panel.chart["layout"]["title"]["text"]
    panel["View"].label = "Table"
    assert panel.view.count("<tr ") == 1 + 6


def test_the_pin_memory_menu_filters_results():
    panel = Panel(frame(row(8, 0, 100), row(8, 0, 200, pin_memory=True)))
    assert "pin_memory=True" in panel.answer
    panel["Pin memory"].label = "Off"
    assert "pin_memory=True" not in panel.answer


@pytest.mark.parametrize("rows", [[], [failed()], [row(None)]])
def test_awkward_results_can_be_shown_in_every_view(rows):
    panel = Panel(frame(*rows))
    for view in panel["View"].options:
        panel["View"].label = view[0]
        assert words(panel.saved).strip().endswith(panel.answer.strip())
        assert panel.answer.strip()


def test_saving_writes_every_trial_and_spares_other_files(tmp_path):
    results = frame(*grid())
    dlkit.save_results(frame(row()), "dlkit-results.csv")
    panel = Panel(results)
    panel["Workers"].value = (0, 0)
    for button in ("Save CSV", "Save report"):
        panel.press(button)
    names = {path.name for path in tmp_path.iterdir()}
    assert names == {"dlkit-results.csv", "dlkit-results-2.csv", "dlkit-results.html"}
    assert "dlkit-results.html" in panel.text
    assert dlkit.explore("dlkit-results-2.csv").results.equals(results)
    assert len(dlkit.explore(sorted(tmp_path.glob("*.csv"))).results) == len(results) + 1


@pytest.mark.parametrize(
    ("given", "options", "error", "words"),
    [
        (5, {}, TypeError, "int"),
        ({}, {}, ValueError, "empty"),
        ("nowhere", {}, FileNotFoundError, "nowhere"),
        ([1, 2], {"batch_sizes": [1]}, TypeError, "batch_size"),
        ({"a": frame(row()), "b": [1]}, {}, TypeError, "'a' is results, but 'b' is not"),
        ({"a": frame(row()), "b": frame()}, {}, ValueError, "'b' have no rows"),
        ({"a": [1]}, {"label": "b"}, TypeError, "keys are the labels"),
        ("typo.csv", {}, FileNotFoundError, "no file or folder 'typo.csv'"),
        ([".", "photso"], {}, FileNotFoundError, "'photso'"),
        (["photso", "pictrs"], {}, FileNotFoundError, "'photso'"),
        ([f"{n}.npy" for n in range(30)], {}, FileNotFoundError, "'0.npy'"),
        ([frame(row()), "old.cvs"], {}, FileNotFoundError, "'old.cvs'"),
        ({"a": frame(row()), "b": "new"}, {}, FileNotFoundError, "'new'"),
        (frame(row()), {"step": 1}, TypeError, "step applies to data"),
    ],
)
def test_bad_input_is_refused_at_once(given, options, error, words):
    with pytest.raises(error, match=words):
        dlkit.explore(given, **options)
