"""The spawn route, which every user with a GPU takes: it must measure what a fork would."""

import enum
import functools
import os
import signal
import sys
import threading
from pathlib import Path

import pytest
import torch
from PIL import Image, ImageFile

import dlkit
from dlkit.process import faults
from tests import zoo
from tests.routes import needs_fork, one_row, planned, sweep

SPAWN = {"isolation": "spawn", "batch_size": 4, "max_batches": 6}
WATCH = r"with dlkit\.watch\(\) as run"
SIZE = 1
opened = None
seen = {}


class Rows(zoo.Made):
    """Opens its file on first use, from a folder that it first enters, and keeps both in this module."""

    entered = False

    def __init__(self, folder):
        super().__init__(length=200)
        (folder / "inside").mkdir()
        (folder / "inside" / "rows").write_bytes(bytes(range(200)))

    def __getitem__(self, index):
        global opened
        if not Rows.entered:
            assert not seen
            os.chdir("inside")
            Rows.entered = seen["folder"] = True
        opened = opened or Path("rows").open("rb", buffering=0)  # noqa: SIM115
        opened.seek(index)
        return opened.read(1)[0]


@needs_fork
@pytest.mark.slow
def test_what_a_dataset_opens_on_first_use_does_not_reach_the_next_trial(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    results = sweep(Rows(tmp_path), num_workers=[0, 2], repeats=2, multiprocessing_context="fork", **SPAWN)
    assert set(results.status) == {"ok"}, results.note.tolist()


def choices():
    backends = torch.backends
    return (
        (ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS, SIZE),
        (torch.are_deterministic_algorithms_enabled(), backends.cudnn.deterministic),
        (backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32),
    )


@pytest.mark.slow
def test_choices_made_in_a_cell_are_carried_over_and_a_step_may_name_torchs_backends(monkeypatch, request):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", None)
    monkeypatch.setattr(sys.modules[__name__], "SIZE", 224)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.backends.cuda.matmul.allow_tf32 = True
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", False))
    torch.use_deterministic_algorithms(True)
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    expected, add, matmul = choices(), torch.ops.aten.add, torch.backends.cuda.matmul

    def step(batch):
        assert choices() == expected
        assert torch.backends.cudnn.deterministic
        assert matmul.allow_tf32
        torch.ops.aten.mul(batch, add(batch, batch))

    row = one_row(range(99), step=step, num_workers=0, **SPAWN)
    assert row.status == "ok", row.note


class Linear(torch.nn.Linear):
    def __init__(self):
        super().__init__(1, 1)


def training(model):
    return lambda batch: model(batch[:, None].float()).sum().backward()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "make",
    [
        lambda: training(torch.jit.script(torch.nn.Linear(1, 1))),
        lambda: training(torch.nn.utils.parametrizations.weight_norm(Linear())),
        pytest.param(lambda: torch.compile(training(Linear()), backend="eager"), marks=pytest.mark.slow),
        lambda: threading.Lock().locked,
    ],
)
def test_a_step_that_cannot_be_copied_is_refused_with_the_lines_that_use_watch(make):
    with pytest.raises(TypeError, match=rf"(?s)step cannot be copied.*{WATCH}"):
        sweep(range(99), step=make(), **SPAWN)


class Forgetful:
    def __init__(self, error=None):
        self.inner, self.error = 1, error

    def __getstate__(self):
        return {"error": self.error}

    def __setstate__(self, state):
        if state["error"]:
            raise state["error"]

    def __call__(self, batch):
        return self.inner


@pytest.mark.slow
@pytest.mark.parametrize(
    ("error", "words"),
    [
        (None, "does not survive being copied"),
        (RecursionError(), "could not be rebuilt"),
        (torch.OutOfMemoryError("CUDA out of memory"), "two copies of the model"),
    ],
)
def test_a_step_whose_copy_fails_gets_the_cause_and_the_lines_that_use_watch(error, words):
    row = one_row(range(99), step=Forgetful(error), num_workers=0, **SPAWN)
    assert words in row.note
    assert "with dlkit.watch() as run" in row.note


@pytest.mark.slow
def test_a_compiled_model_is_compiled_once_for_all_trials(tmp_path):
    log = tmp_path / "compilations"

    def backend(graph, inputs):
        with log.open("a") as file:
            file.write(".")
        return graph.forward

    class FromACell(torch.nn.Linear):
        def forward(self, rows):
            return super().forward(rows).relu()

    step = training(torch.compile(FromACell(1, 1), backend=backend))
    results = sweep(range(99), step=step, num_workers=0, repeats=3, **SPAWN)
    assert set(results.status) == {"ok"}, results.note[0]
    assert log.read_text() == "."


@pytest.mark.slow
def test_a_compilation_that_a_copy_forgets_is_noted():
    (model := Linear()).compile(backend="eager")
    assert "ran uncompiled" in one_row(range(99), step=training(model), num_workers=0, **SPAWN).note


def test_batches_go_where_the_steps_model_is(machine_with):
    machine_with("meta")
    steps = [training(Linear()), training(Linear().to("meta"))]
    assert [planned(step=step, num_workers=0, isolation="none").device[0] for step in steps] == [
        "cpu",
        "meta",
    ]


@pytest.mark.gpu
def test_a_step_that_needs_part_of_its_batch_on_the_cpu_is_offered_that():
    def step(batch):
        torch.nn.utils.rnn.pack_padded_sequence(batch[None], batch * 0 + 1)

    assert "device='cpu'" in dlkit.sweep(range(99), step=step, num_workers=0, **SPAWN).note[0]


def test_windows_causes(monkeypatch):
    monkeypatch.setattr(signal, "Signals", enum.IntEnum("Signals", {"CTRL_C_EVENT": 0}))
    assert "exited with code 0" in str(faults.death("A worker", 0))
    for text in ("[WinError 1455] The paging file is too small", "shared file mapping, error code: <1455>"):
        assert "Use fewer workers" in str(faults.explain(OSError(text)))


@pytest.mark.slow
def test_an_lru_cache_that_spawned_workers_could_not_be_sent_is_measured_and_named():
    data = zoo.Made(functools.lru_cache(8)(abs))
    row = dlkit.sweep(data, num_workers=1, multiprocessing_context="spawn", **SPAWN).iloc[0]
    assert (row.status, "cannot send an lru_cache" in row.note) == ("ok", True), row.note
