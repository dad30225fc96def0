import io
import pickle

import numpy as np
import pytest
import torch

from dlkit.process import machine, transport
from tests.routes import sweep


def carried(value):
    file = io.BytesIO()
    transport.dump(file, {"value": value})
    return pickle.loads(file.getvalue())["value"], file.tell()


def test_views_of_one_tensor_are_sent_once_and_stay_shared():
    base = torch.arange(100_000, dtype=torch.float32)
    views, size = carried([base[start:] for start in range(50)])
    assert size < 1.1 * base.nbytes
    views[0][49] = -1
    assert views[49][0] == -1
    assert views[7][:2].tolist() == [7, 8]


def test_overlapping_windows_of_an_array_are_sent_once():
    base = np.arange(100_000.0)
    windows = np.lib.stride_tricks.sliding_window_view(base, 500)
    (copy, backwards), size = carried((windows, base[::-3]))
    assert size < 1.1 * base.nbytes
    assert np.array_equal(copy[123], windows[123])
    assert np.array_equal(backwards, base[::-3])


@pytest.mark.parametrize("order", ["C", "F"])
def test_a_memory_map_and_its_views_go_by_path(tmp_path, order):
    rows = np.arange(60_000.0).reshape(-1, 6).copy(order)
    np.save(tmp_path / "rows.npy", rows)
    mapped = np.load(tmp_path / "rows.npy", mmap_mode="r")
    copies, size = carried([mapped, mapped[10:, 2], np.asarray(mapped)[5:]])
    assert size < 2000
    assert all(map(np.array_equal, copies, [rows, rows[10:, 2], rows[5:]]))


def test_a_map_that_was_opened_for_writing_is_not_emptied(tmp_path):
    mapped = np.memmap(tmp_path / "rows", dtype="int32", mode="w+", shape=4)
    mapped[:] = 7
    assert carried(mapped)[0].tolist() == mapped.tolist() == [7] * 4


@pytest.mark.parametrize(
    "tensor",
    [torch.zeros(0), torch.tensor(True), torch.ones(2, 3, dtype=torch.bfloat16).T, torch.eye(3).to_sparse()],
)
def test_awkward_tensors_arrive_equal(tensor):
    assert carried(tensor)[0].to_dense().equal(tensor.to_dense())


def test_a_copy_that_would_not_fit_is_refused_before_any_trial(monkeypatch):
    monkeypatch.setattr(machine, "free_memory", lambda: 2**20)
    with pytest.raises(
        MemoryError, match=r"needs at least 4 MiB, and 1 MiB of RAM is free.*isolation='none'"
    ):
        sweep(torch.zeros(2**20), isolation="spawn")


CELL = """
from functools import cache, lru_cache

@cache
def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

class Data:
    def __init__(self):
        self.read = lru_cache(8)(self._read)

    def _read(self, index):
        return fibonacci(index)

    @lru_cache(4)
    def __getitem__(self, index):
        return self.read(index)
"""


def test_functions_with_an_lru_cache_arrive_from_a_cell_with_empty_caches():
    exec(CELL, cell := {"__name__": "__main__"})
    (data := cell["Data"]())[3]
    copy, _ = carried(data)
    assert copy.read.cache_info() == (0, 0, 8, 0)
    assert copy[20] == 6765
    assert copy.read.__wrapped__.__self__ is copy
