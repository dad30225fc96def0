"""Moving batches, on torch's meta device everywhere and on a real accelerator where there is one."""

from collections import namedtuple

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import dlkit
from dlkit.spec.loader import LoaderSpec
from dlkit.study.workload import Workload
from tests import zoo

Pair = namedtuple("Pair", "left right")


def test_every_tensor_in_a_batch_is_moved_and_its_structure_is_kept():
    class Graph:
        def to(self, device):
            self.device = device

    one = torch.ones(1)
    batch = {"names": ["a"], "pair": Pair(one, 3), "packed": zoo.Packed(one), "graph": Graph(), "list": [one]}
    moved = Workload(LoaderSpec([]), device="meta").transfer(batch, pinned=True)
    assert {
        moved["pair"].left.device.type,
        moved["packed"].values.device.type,
        moved["list"][0].device.type,
    } == {"meta"}
    assert (moved["names"], moved["pair"].right, moved["graph"].device) == (["a"], 3, "meta")
    assert batch["packed"].values is one


@pytest.mark.gpu
@pytest.mark.parametrize("data", [zoo.Made(), zoo.Stream()], ids=["indexed", "stream"])
def test_pinning_is_an_axis_and_the_step_gets_batches_on_the_device(data):
    def step(batch):
        assert batch.device.type != "cpu"

    results = dlkit.sweep(data, step=step, batch_size=8, num_workers=[0, 2], pin_memory=[False, True])
    assert list(results.pin_memory) == [False, True, False, True]
    assert set(results.status) == {"ok"}
    assert set(results.isolation) == {"spawn"}


@pytest.mark.gpu
def test_counting_does_not_stop_a_streams_batches_from_being_pinned():
    def step(batch):
        assert batch.is_pinned()

    results = dlkit.sweep(zoo.Stream(), step=step, device="cpu", batch_size=8, num_workers=1, pin_memory=True)
    assert list(results.status) == ["ok"]


@pytest.mark.gpu
def test_a_model_on_the_device_is_trained_only_in_the_trials():
    model = torch.nn.Linear(4, 1).to(torch.accelerator.current_accelerator())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    before = model.bias.item()

    def step(batch):
        model(batch).sum().backward()
        optimizer.step()

    stages = dlkit.diagnose(torch.rand(999, 4), step=step, batch_size=8).stages.set_index("stage")
    assert stages.seconds["transfer"] > 0
    assert model.bias.item() == before


@pytest.mark.gpu
def test_tensors_on_the_device_are_offered_the_tensor_loader(remedies_win):
    rows = torch.rand(9999, 8, device=torch.accelerator.current_accelerator())
    found = dlkit.diagnose(DataLoader(TensorDataset(rows), 64, shuffle=True), progress=False)
    assert isinstance(found.loader(), dlkit.TensorDataLoader)
    assert "Left out" not in str(found)


@pytest.mark.gpu
def test_batches_on_the_device_cannot_be_pinned():
    rows = torch.rand(99, 8, device=torch.accelerator.current_accelerator())
    results = dlkit.sweep(rows, batch_size=8, num_workers=0, pin_memory=[False, True], progress=False)
    assert list(results.status) == ["ok", "error"]
    assert "Leave pin_memory off" in results.note[1]
