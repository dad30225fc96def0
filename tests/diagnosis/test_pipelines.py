"""The benchmark's pipelines, whose files are real HDF5, Parquet, Arrow, zip and JPEG ones."""

import math

import pytest
import torch
from torch.utils.data import DataLoader

import dlkit
from tests.routes import needs_fork

pipelines = pytest.importorskip("pipelines")
pytestmark = [pytest.mark.ecosystem, pytest.mark.slow, needs_fork]

UNTRIED = {"slow_library", "frozen_epoch", "same_augmentations"}
OPTIONS = {"progress": False, "device": "cpu", "torch_threads": 1}


@pytest.mark.parametrize(
    ("check", "make"), [(check, make) for check, forms in pipelines.PLANTED.items() for make in forms]
)
def test_a_planted_cause_is_named_and_its_remedy_runs(check, make, tmp_path):
    loader, step = pipelines.build(make, tmp_path)
    found = dlkit.diagnose(loader, step=step, **OPTIONS)
    row = found.findings.set_index("check").loc[check]
    assert math.isnan(row.gain) == (check in UNTRIED), found
    assert ("bound" in row.advice) == (check == "slow_library")
    if "YOUR_" not in row.advice:
        mended, _ = pipelines.pasted(row.advice, loader)
        step(next(iter(mended)))


@pytest.mark.parametrize("make", pipelines.HEALTHY)
def test_a_healthy_pipeline_has_no_findings(make, tmp_path):
    loader, step = pipelines.build(make, tmp_path)
    found = dlkit.diagnose(loader, step=step, **OPTIONS)
    assert found.findings.empty, found
    assert "Left out" not in str(found)


@pytest.mark.parametrize("route", [{}, {"isolation": "spawn", "multiprocessing_context": "spawn"}])
def test_chunks_too_large_for_hdf5s_cache_are_read_whole(tmp_path, route):
    data = pipelines.Hdf5(tmp_path / "a.h5", (4096, 3, 64, 64), chunks=(1024, 3, 64, 64), compression="lzf")
    loader = DataLoader(data, 4, shuffle=True, num_workers=len(route) // 2)
    row = dlkit.diagnose(loader, **OPTIONS, **route).findings.set_index("check").loc["random_access"]
    assert row.gain > 3
    exec(row.advice.partition("\n\n")[2], names := {"loader": loader})
    last = data[4095]
    assert (names["read"](data.rows, 4095) == last).all()
    assert sorted(names["loader"].sampler) == list(range(4096))


def test_a_file_that_is_read_whole_for_each_sample_gets_a_bound(tmp_path):
    torch.save(torch.rand(2000, 512), tmp_path / "all.pt")
    data = pipelines.Made(lambda index: torch.load(tmp_path / "all.pt")[index].clone(), 2000)
    row = dlkit.diagnose(DataLoader(data, 8), **OPTIONS).findings.iloc[0]
    assert (row.check, math.isnan(row.gain), "bound" in row.advice) == ("random_access", True, True)
    assert "torch.load" in row.evidence
