"""Real training under Lightning, the Hugging Face Trainer, accelerate and torchrun, and their loaders."""

import json
import os
import subprocess
import sys
import time

import pytest
import torch
from torch.utils.data import DataLoader

import dlkit
from tests import zoo
from tests.routes import one_row

pytestmark = [pytest.mark.ecosystem, pytest.mark.slow]
QUICK = {"progress": False, "budget_s": 60, "num_workers": [0, 2]}
indexed_and_stream = pytest.mark.parametrize(("stream", "isolation"), [(False, "spawn"), (True, "auto")])


def row(index):
    return {"x": torch.full((2,), float(index))}


class Model(torch.nn.Linear):
    def __init__(self):
        super().__init__(2, 1)

    def forward(self, x, return_loss=True):
        time.sleep(0.01)
        return {"loss": super().forward(x).mean()}


def lightning_parts():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def training_step(self, batch, number):
            return self.model(**batch)["loss"]

        def validation_step(self, batch, number):
            time.sleep(0.2)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    return Module(), lightning.Trainer(accelerator="cpu", max_epochs=2, val_check_interval=20, **quiet)


def hugging_face(folder, **arguments):
    import transformers

    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "dataloader_pin_memory": False}
    options = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 4, "num_train_epochs": 2}
    arguments = transformers.TrainingArguments(str(folder), use_cpu=True, **quiet | options | arguments)
    data = {"train_dataset": zoo.Made(row, 256, wait=0.01), "eval_dataset": zoo.Made(row, 16)}
    return transformers.Trainer(Model(), arguments, **data)


def test_lightning_with_validation_inside_an_epoch():
    module, trainer = lightning_parts()
    with dlkit.watch() as run:
        trainer.fit(module, DataLoader(zoo.Made(row, 320, wait=0.008), 8), DataLoader(zoo.Made(row, 24), 8))
    assert run.summary.batches.tolist() == [80, 14]
    steps = run.batches.query("loader == @run.summary.loader[0]").step_s
    assert 0.01 < steps.mean() <= steps.max() < 0.6  # a validation takes 0.6 s
    assert dlkit.tune(run, **QUICK).settings["num_workers"] == 2


def test_the_trainer_with_accumulation_gets_its_advice_as_training_arguments(tmp_path):
    trainer = hugging_face(tmp_path, eval_strategy="steps", eval_steps=5)
    with dlkit.watch() as run:
        trainer.train()
    assert len(run.summary) == 2
    assert run.summary.samples[0] == 512
    assert run.summary.step_s[0] > 0.01
    advice = dlkit.tune(run, **QUICK)
    assert "TrainingArguments(" in str(advice)
    exec(advice.code, pasted := {})
    assert (pasted["args"].dataloader_num_workers, pasted["args"].per_device_train_batch_size) == (2, 8)
    assert hugging_face(tmp_path, **advice.training_arguments).get_train_dataloader().num_workers == 2


@indexed_and_stream
def test_a_prepared_loader_is_watched_and_measured_as_the_loader_inside(stream, isolation):
    from accelerate import Accelerator

    data = zoo.Stream(length=200) if stream else zoo.Made(length=200)
    loader = Accelerator(cpu=True).prepare(DataLoader(data, 8))
    with dlkit.watch() as run:
        list(loader)
    assert run.summary[["batches", "samples"]].values.tolist() == [[25, 200]]
    assert dlkit.benchmark(loader).num_examples == 200
    for given in (loader, run):
        found = one_row(given, isolation=isolation, num_workers=1, max_batches=10)
        assert (found.status, found.batch_size, found.samples) == ("ok", 8, 8 * found.batches)


def test_the_trainers_loader_gets_the_workers_that_it_needs(tmp_path):
    advice = dlkit.tune(hugging_face(tmp_path).get_train_dataloader(), isolation="spawn", **QUICK)
    assert advice.training_arguments["dataloader_num_workers"] == 2


@indexed_and_stream
def test_a_stateful_loader_is_measured_as_a_data_loader_and_advised_as_itself(stream, isolation):
    from torchdata.stateful_dataloader import StatefulDataLoader

    loader = StatefulDataLoader(zoo.Stream(length=99) if stream else range(99), 4, shuffle=not stream)
    with dlkit.watch() as run:
        list(loader)
    assert run.summary.samples.tolist() == [99]
    loader.state_dict()
    found = one_row(loader, isolation=isolation, batch_size=8, num_workers=1)
    assert (found.status, found.shuffle) == ("ok", not stream)
    advice = dlkit.tune(loader, num_workers=0, progress=False)
    exec(advice.code, pasted := {"loader": loader})
    assert type(advice.loader()) is type(pasted["loader"]) is StatefulDataLoader
    assert sum(map(len, pasted["loader"])) == 99


def test_what_holds_a_loader_gets_a_message_that_shows_watch(tmp_path):
    import lightning
    from lightning.pytorch.utilities import CombinedLoader

    holders = [*lightning_parts(), lightning.LightningDataModule(), CombinedLoader([DataLoader([0])])]
    for holder in [*holders, hugging_face(tmp_path), iter(DataLoader([0]))]:
        with pytest.raises(TypeError, match=r"with dlkit\.watch\(\) as run"):
            dlkit.tune(holder)


RANKS = """
import json, pathlib, sys, time, torch, dlkit
from torch.utils.data import DataLoader, DistributedSampler

with dlkit.watch() as run:
    torch.distributed.init_process_group("gloo")
    rank = torch.distributed.get_rank()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    data = torch.zeros(40, 1)
    step = lambda batch: model(batch).sum().backward()
    for batch in DataLoader(data, 4, sampler=DistributedSampler(data)):
        step(batch)
try:
    dlkit.tune(data, step=step)
except TypeError as error:
    said = [*run.summary[["rank", "samples"]].values.tolist(), str(run), str(error)]
pathlib.Path(f"{rank}.json").write_text(json.dumps(said))
torch.distributed.destroy_process_group()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the loopback interface is named for Linux")
def test_each_rank_sees_its_own_loader_and_says_which_it_is(tmp_path):
    (tmp_path / "train.py").write_text(RANKS)
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *loopback, "train.py"]
    subprocess.run(
        command, cwd=tmp_path, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, timeout=240, check=True
    )
    for rank in range(2):
        figures, card, refusal = json.loads((tmp_path / f"{rank}.json").read_text())
        assert figures == [rank, 20]
        assert f"Rank {rank}" in " ".join(card.split())
        assert "dlkit.watch()" in refusal
