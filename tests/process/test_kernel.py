"""The notebook stays as it was."""

import _thread
import multiprocessing
import os
import random
import subprocess
import sys
import textwrap
import threading
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import DataLoader

from dlkit.process import machine
from tests import zoo
from tests.routes import both_routes, every_route, needs_fork, one_row, sweep, until

ROOT = Path(__file__).parents[2]
any_isolation = pytest.mark.parametrize(
    "isolation", [pytest.param("fork", marks=needs_fork), "spawn", "none"]
)


@contextmanager
def script(tmp_path, text):
    path = tmp_path / "train.py"
    path.write_text(textwrap.dedent(text))
    environment = os.environ | {"PYTHONPATH": str(ROOT), "TMPDIR": str(tmp_path)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, path], env=environment, text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


@any_isolation
@pytest.mark.slow
def test_a_sweep_leaves_every_random_state_alone(isolation):
    def draws(between):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        generator = torch.Generator().manual_seed(1)
        between(DataLoader(zoo.Made(zoo.augmented, length=99), shuffle=True, generator=generator))
        own = torch.rand(1, generator=generator).item()
        return random.random(), np.random.rand(), torch.rand(1).item(), own, torch.get_num_threads()

    options = {"num_workers": [0, 1], "max_batches": 4, "torch_threads": 1, "isolation": isolation}
    assert draws(lambda loader: sweep(loader, **options)) == draws(lambda loader: None)


@both_routes
def test_each_shuffled_trial_has_its_own_order_and_an_unshuffled_one_keeps_its_order(route, tmp_path):
    def orders(shuffle):
        log = tmp_path / str(shuffle)

        def step(batch):
            with log.open("a") as file:
                print(batch.tolist(), file=file)

        sweep(range(9999), route, batch_size=3, shuffle=shuffle, repeats=3, max_batches=1, step=step)
        return set(log.read_text().splitlines())

    assert len(orders(True)) == 3
    assert orders(False) == {"[0, 1, 2]"}


@both_routes
def test_a_loader_in_use_and_the_weights_are_untouched(route):
    if route["isolation"] == "fork" and machine.hardware().accelerator:
        pytest.skip("with an accelerator, autograd has threads that a fork lacks")
    loader = DataLoader(zoo.Made(float, length=12), batch_size=4, num_workers=1, persistent_workers=True)
    model = torch.nn.Linear(1, 1).double()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)

    def step(batch):
        before = model.bias.item()
        optimizer.zero_grad()
        model(batch[:, None]).sum().backward()
        optimizer.step()
        assert model.bias.item() != before

    batches = iter(loader)
    step(next(batches))
    torch.rand(600, 600).sum()  # starts the thread pool that a fork would wait for
    weights = model.bias.item()
    row = one_row(
        loader, route, num_workers=1, step=lambda b: (step(b), torch.rand(600, 600).sum()), max_batches=6
    )
    assert row.status == "ok", row.note
    assert model.bias.item() == weights
    assert next(batches).tolist() == [4, 5, 6, 7]
    assert torch.cat(list(loader)).tolist() == list(range(12))


@both_routes
def test_a_managers_cache_works_in_the_trial_and_afterwards(route):
    with multiprocessing.get_context("fork").Manager() as manager:
        cache = manager.dict({0: 0})
        data = zoo.Made(lambda index: cache.setdefault(index, index))
        assert one_row(data, route, num_workers=0, max_batches=4).status == "ok"
        assert cache[3] == 3


def test_without_isolation_the_step_trains_the_real_model():
    seen = []
    assert one_row(range(99), batch_size=3, step=seen.append, isolation="none", max_batches=5).batches == len(
        seen
    )


@both_routes
def test_the_kernel_never_calls_the_dataset(route):
    kernel = os.getpid()

    class Shy(zoo.Made):
        def __len__(self):
            assert os.getpid() != kernel
            return 10

        def __getitem__(self, index):
            assert os.getpid() != kernel
            return index

    assert one_row(Shy(), route, num_workers=1, shuffle=True, max_batches=2).status == "ok"


@every_route
def test_code_from_a_cell_is_measured_with_a_note_where_a_plain_loader_would_fail(route):
    offset = 3
    row = one_row(zoo.Made(lambda index: index + offset), route, num_workers=1, max_batches=4)
    assert row.status == "ok"
    assert ("cannot import `<lambda>`" in row.note) == (route["multiprocessing_context"] != "fork")


def test_what_cannot_be_pickled_is_named_with_the_way_out():
    data = zoo.Made()
    data.store = {"guard": threading.Lock()}
    with pytest.raises(TypeError, match=r"dataset\.store\['guard'\] \(a lock\).*isolation='none'"):
        sweep(data, isolation="spawn")


@needs_fork
def test_auto_forks_what_it_cannot_spawn(monkeypatch):
    monkeypatch.setattr("multiprocessing.get_start_method", lambda allow_none: "forkserver")
    data = zoo.Made()
    data.guard = threading.Lock()
    assert one_row(data, num_workers=0, max_batches=2).isolation == "fork"


@every_route
@pytest.mark.usefixtures("leaves_nothing")
def test_an_interrupt_returns_the_finished_rows(route, tmp_path):
    def interrupt_once_stuck():
        until((tmp_path / "stuck").exists)
        _thread.interrupt_main()

    threading.Thread(target=interrupt_once_stuck, daemon=True).start()
    data = zoo.Made(partial(zoo.in_workers, partial(zoo.mark_and_block, tmp_path / "stuck")))
    results = sweep(data, route, num_workers=[0, 2], max_batches=4)
    assert list(results.status) == ["ok"]  # an ignored interrupt would add a timeout row


@pytest.mark.usefixtures("leaves_nothing")
def test_an_interrupt_before_the_first_trial_returns_an_empty_frame():
    class Interrupting(zoo.Made):
        def __getstate__(self):
            _thread.interrupt_main()
            return vars(self)

    results = sweep(Interrupting(), isolation="spawn")
    assert results.empty
    assert "samples_per_s" in results


@every_route
@pytest.mark.slow
def test_a_trial_and_its_workers_exit_when_the_kernel_is_killed(route, tmp_path):
    text = f"""
        import functools, pathlib, dlkit
        from tests import zoo

        stuck = functools.partial(zoo.mark_and_block, pathlib.Path({str(tmp_path / "stuck")!r}))
        dlkit.sweep(zoo.Made(functools.partial(zoo.in_workers, stuck)), num_workers=1, **{route!r})
    """
    with script(tmp_path, text) as kernel:
        until(lambda: (tmp_path / "stuck").exists() or kernel.poll() is not None, 120)
        assert kernel.poll() is None, kernel.stderr.read()
        family = psutil.Process(kernel.pid).children(recursive=True)
        kernel.kill()
    assert len(family) >= 2
    _, alive = psutil.wait_procs(family, timeout=30)
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []
    assert not list(tmp_path.glob("dlkit-*"))


@pytest.mark.slow
@both_routes
def test_many_settings_from_an_unguarded_script_make_one_bar_and_no_noise(route, tmp_path):
    text = f"""
        import multiprocessing, sys, dlkit

        class Mine(list):
            pass

        print("top")
        options = {route!r} | dict(max_batches=1)
        grid = dlkit.sweep(Mine(range(999)), batch_size=range(1, 13), num_workers=0, **options)
        many = dlkit.sweep(Mine(range(9)), num_workers=3, progress=False, **options)
        options.update(multiprocessing_context="spawn", progress=False)
        more = dlkit.sweep(Mine(range(9)), num_workers=1, **options)
        print(len(grid), *{{*grid.status, *many.status, *more.status}}, "will fail" in more.note[0])
        loaded = {{"plotly", "ipywidgets"}} & set(sys.modules)
        print(multiprocessing.get_start_method(allow_none=True), loaded)
    """
    with script(tmp_path, text) as process:
        out, err = process.communicate(timeout=300)
    assert out.splitlines() == ["top", "12 ok False", "None set()"], err
    assert all(line.startswith("Mine: ") for line in err.splitlines() if line)
    assert err.count(" 0/12 ") == 1


def _sweep_into(results, route):
    results.put(one_row(zoo.Made(), route, num_workers=1, max_batches=2).status)


@both_routes
def test_a_daemon_process_can_sweep(route):
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    process = context.Process(target=_sweep_into, args=(results, route), daemon=True)
    process.start()
    process.join(120)
    assert process.exitcode == 0
    assert results.get() == "ok"


SCRIPT = """
import dlkit
from dlkit.process import machine

class Beside:
    def __len__(self):
        return 99

    def __getitem__(self, index):
        return len(__file__)

if __name__ == "__main__":
    print(*dlkit.sweep(Beside(), batch_size=2, num_workers=[0, 1], max_batches=4, progress=False).status)
"""


@pytest.mark.slow
def test_a_script_keeps_its_file_in_a_trial(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    ran = subprocess.run(
        [sys.executable, "train.py"], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    assert ran.stdout.split() == ["ok", "ok"]
