"""Advice on real libraries' loaders. Each is imported in its test, as a fork inherits all that is loaded."""

import time

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import dlkit
from dlkit.process import machine
from tests import zoo
from tests.rehearsal.offers import offered, pasted, points_to_the_loader, withheld
from tests.routes import needs_fork

BRIEF = {"progress": False, "device": "cpu", "torch_threads": 1, "max_batches": 12}
pytestmark = [pytest.mark.ecosystem, pytest.mark.slow, needs_fork]


@pytest.fixture
def shards(tmp_path):
    import webdataset

    paths = [str(tmp_path / f"{shard}.tar") for shard in range(4)]
    for shard, path in enumerate(paths):
        with webdataset.TarWriter(path) as tar:
            for index in range(40):
                tar.write({"__key__": f"{shard}-{index}", "cls": shard * 40 + index})
    return paths


def orders(loader):
    return [torch.cat([batch for (batch,) in loader]).tolist() for _ in range(2)]


@pytest.mark.checks("lost_in_workers")
@pytest.mark.parametrize("workers", [0, 1])
def test_a_shuffle_that_counts_its_own_epochs_still_differs(shards, workers):
    import webdataset

    steps = [webdataset.split_by_worker, webdataset.tarfile_to_samples(), webdataset.detshuffle(20)]
    data = webdataset.DataPipeline(
        webdataset.SimpleShardList(shards),
        *steps,
        webdataset.decode(),
        webdataset.to_tuple("cls"),
    )
    loader = DataLoader(data, 8, num_workers=workers, persistent_workers=bool(workers))
    assert "replay the first" in withheld(loader, num_workers=2, persistent_workers=False)
    new = offered(loader, num_workers=2, persistent_workers=True).loader
    one, two = orders(new)
    assert one != two
    assert sorted(one) == sorted(two) == list(range(160))
    restarts = not workers
    diagnosed = DataLoader(data, 8, num_workers=1, persistent_workers=not restarts)
    found = dlkit.diagnose(diagnosed, step=0.02, progress=False)
    assert ("frozen_epoch" in list(found.findings.check)) == restarts


@pytest.mark.parametrize(
    ("length", "workers", "why"),
    [(10**6, 0, "`with_epoch` counts"), (10**6, 2, "`with_epoch` counts"), (64, 2, "192 samples")],
)
def test_an_epoch_of_resampled_shards_keeps_its_length(shards, length, workers, why):
    import webdataset

    data = webdataset.WebDataset(shards, resampled=True, shardshuffle=False).decode().to_tuple("cls")
    loader = DataLoader(data.with_epoch(length), 8, num_workers=workers)
    assert why in withheld(loader, num_workers=3, persistent_workers=not workers)


def test_long_shuffled_shards_get_workers(shards):
    import webdataset

    data = webdataset.WebDataset(shards * 2000, shardshuffle=10).shuffle(30).decode().to_tuple("cls")
    assert offered(DataLoader(data, 8), num_workers=2, persistent_workers=True).loader.num_workers == 2


@pytest.mark.checks("lost_in_workers")
def test_a_hugging_face_stream_keeps_its_epoch_and_gets_workers():
    import datasets

    table = datasets.Dataset.from_dict({"id": range(160)})
    stream = table.to_iterable_dataset(num_shards=4).shuffle(seed=0, buffer_size=10)
    loader = offered(DataLoader(stream, 8), num_workers=2).loader
    dlkit.diagnose(loader, step=0.02, progress=False)
    assert (stream.epoch, loader.num_workers) == (0, 2)
    epochs = []
    for epoch in range(2):
        stream.set_epoch(epoch)
        epochs.append(torch.cat([batch["id"] for batch in loader]).tolist())
    assert epochs[0] != epochs[1]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_graph_loaders_keep_their_class_and_their_batches():
    from torch_geometric.data import Data
    from torch_geometric.loader import DataLoader as GraphLoader
    from torch_geometric.loader import NodeLoader
    from torch_geometric.sampler import BaseSampler, SamplerOutput

    class Alone(BaseSampler):
        sample_from_edges = None

        def sample_from_nodes(self, index):
            time.sleep(0.01)
            none = torch.zeros(0, dtype=torch.long)
            return SamplerOutput(index.node, none, none, none, metadata=(index.input_id, None))

    graph = Data(x=torch.rand(200, 2), edge_index=torch.tensor([[0, 1], [1, 2]]))
    nodes = NodeLoader(graph, Alone(), batch_size=8, filter_per_worker=False)
    advice = dlkit.tune(nodes, num_workers=2, **BRIEF)
    assert points_to_the_loader(advice)
    assert torch.cat([batch.x for batch in advice.loader()]).equal(graph.x)

    loader = GraphLoader(zoo.Made(lambda index: graph, 64), 4, follow_batch=["x"])
    new = pasted(dlkit.tune(loader, num_workers=2, **BRIEF).code, loader=loader, GraphLoader=GraphLoader)
    assert (new.num_workers, "x_batch" in next(iter(new))) == (2, True)


def row(index):
    return {"x": np.float32([index])}


@pytest.mark.parametrize(
    ("kind", "watched"),
    [("two devices", False), ("two devices", True), ("drop_last", True), ("stream", False)],
)
def test_the_trainers_batches_stay_as_they_were(kind, watched, tmp_path):
    import transformers

    class Model(torch.nn.Linear):
        def forward(self, x):
            return {"loss": super().forward(x).sum()}

    own = {"per_device_train_batch_size": 4, "dataloader_drop_last": kind == "drop_last"}
    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "max_steps": 20, "use_cpu": True}
    arguments = transformers.TrainingArguments(str(tmp_path), **own, **quiet)
    if kind == "two devices":
        if machine.hardware().accelerator:
            pytest.skip("the Trainer would move its model to a real device")
        arguments._n_gpu = 2
    data = (zoo.Stream if kind == "stream" else zoo.Made)(row, 400, wait=0.002)
    trainer = transformers.Trainer(Model(1, 1), arguments, train_dataset=data)
    with dlkit.watch() as run:
        trainer.train()
    advice = dlkit.tune(run if watched else trainer.get_train_dataloader(), num_workers=2, **BRIEF)
    assert "TrainingArguments(" in str(advice)
    assert own.items() <= advice.training_arguments.items()
    assert advice.training_arguments["dataloader_num_workers"] == 2


def test_a_prepared_loader_comes_back_prepared():
    from accelerate import Accelerator

    loader = Accelerator(cpu=True).prepare(DataLoader(zoo.Made(length=64, wait=0.002), 8))
    with dlkit.watch() as run:
        list(loader)
    for given in (loader, run):
        new = dlkit.tune(given, num_workers=2, **BRIEF).loader()
        assert (type(new), new.num_workers, loader.num_workers) == (type(loader), 2, 0)
        assert torch.cat(list(new)).tolist() == list(range(64))
