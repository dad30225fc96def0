"""The benchmark's pipelines, whose files are real HDF5, Parquet, Arrow, zip and JPEG ones.

What their remedies gain, and that none gains on a healthy one, is for the benchmark to show.
"""

import math

import pipelines
import pytest
import torch
from torch.utils.data import DataLoader

import dlkit
from dlkit.diagnosis.evidence import Evidence
from tests.routes import needs_fork

pytestmark = [pytest.mark.ecosystem, pytest.mark.slow, needs_fork]

# Other tests plant these causes in much the same way.
PLAIN_FORMS = {
    pipelines.padded_text,
    pipelines.large_photos_as_bytes,
    pipelines.lists_of_ints,
    pipelines.crop_of_a_recording,
    pipelines.concatenated,
    pipelines.seldom_used_generator,
}
UNTRIED = {"small_tensors", "frozen_epoch", "same_augmentations"}
FINDERS = {
    "repeated_work": "plan",
    "frozen_epoch": "lost_in_workers",
    "same_augmentations": "lost_in_workers",
}
OPTIONS = {"progress": False, "device": "cpu", "torch_threads": 1}


@pytest.fixture
def never_waits(monkeypatch):
    """On a busy machine the loop waits and some samples are slow, so a finding would be right."""
    monkeypatch.setattr(Evidence, "headroom", 1.0)
    monkeypatch.setattr(Evidence, "scan", None)


@pytest.mark.parametrize(
    ("check", "make"),
    [
        pytest.param(check, make, marks=pytest.mark.checks(FINDERS.get(check, check)))
        for check, forms in pipelines.PLANTED.items()
        for make in forms
        if make not in PLAIN_FORMS
    ],
)
@pytest.mark.usefixtures("remedies_win")
def test_a_planted_cause_is_named_and_its_remedy_runs(check, make, tmp_path):
    loader, step = pipelines.build(make, tmp_path)
    found = dlkit.diagnose(loader, step=step, **OPTIONS)
    row = found.findings.set_index("check").loc[check]
    assert math.isnan(row.gain) == (check in UNTRIED), found
    assert ("bound" in row.advice) == (check == "small_tensors")
    has_code = "\n\n" in row.advice
    assert has_code == (check not in ("repeated_work", "small_tensors", "oversized_images"))
    if has_code:
        step(next(iter(pipelines.pasted(row.advice, loader))))


@pytest.mark.parametrize("make", pipelines.HEALTHY)
@pytest.mark.usefixtures("remedies_win", "never_waits")
def test_a_healthy_pipeline_has_no_faults(make, tmp_path):
    loader, step = pipelines.healthy(make, tmp_path)
    found = dlkit.diagnose(loader, step=step, **OPTIONS)
    assert found.findings.empty, found
    assert "Left out" not in str(found)


@pytest.mark.checks("random_access")
def test_chunks_too_large_for_hdf5s_cache_get_the_setting_that_holds_them(tmp_path):
    data = pipelines.Hdf5(tmp_path / "a.h5", (4096, 3, 64, 64), chunks=(1024, 3, 64, 64), compression="lzf")
    row = (
        dlkit.diagnose(DataLoader(data, 4, shuffle=True), **OPTIONS)
        .findings.set_index("check")
        .loc["random_access"]
    )
    assert "rdcc_nbytes" in row.advice
    assert "bound" in row.advice


@pytest.mark.checks("random_access")
def test_a_file_that_is_read_whole_for_each_sample_gets_a_bound(tmp_path):
    torch.save(torch.rand(2000, 512), tmp_path / "all.pt")
    data = pipelines.Made(lambda index: torch.load(tmp_path / "all.pt")[index].clone(), 2000)
    row = dlkit.diagnose(DataLoader(data, 8), **OPTIONS).findings.iloc[0]
    assert (row.check, math.isnan(row.gain), "bound" in row.advice) == ("random_access", True, True)
    assert "torch.load" in row.evidence
