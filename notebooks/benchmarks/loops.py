"""One model trained in three kinds of loop. Each returns the seconds of every epoch, without validation."""

import logging
import tempfile
import time
import warnings

import lightning
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader, Dataset

BATCH_SIZE = 16

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
transformers.logging.set_verbosity_error()
warnings.filterwarnings("ignore")


class Rows(Dataset):
    """Each sample waits, and the dataset adds up how long that really took."""

    def __init__(self, batches, wait_s):
        self.length, self.wait_s, self.waited_s = batches * BATCH_SIZE, wait_s, 0.0
        self.row = {"inputs": torch.zeros(64), "labels": 0}

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if self.wait_s:
            before = time.perf_counter()
            time.sleep(self.wait_s)
            self.waited_s += time.perf_counter() - before
        return self.row


class Model(nn.Module):
    """A small network, and a wait that stands for a GPU's share of the step."""

    def __init__(self, step_s):
        super().__init__()
        self.layers, self.step_s = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)), step_s

    def forward(self, inputs, labels):
        time.sleep(self.step_s)
        return {"loss": nn.functional.cross_entropy(self.layers(inputs), labels)}


def plain(data, step_s, epochs, advice=None):
    model, seconds = Model(step_s), []
    optimizer = torch.optim.SGD(model.parameters())
    loader = DataLoader(data, shuffle=True, **advice.settings if advice else {"batch_size": BATCH_SIZE})
    for _ in range(epochs):
        began = time.perf_counter()
        for batch in loader:
            optimizer.zero_grad()
            model(**batch)["loss"].backward()
            optimizer.step()
        seconds.append(time.perf_counter() - began)
    return seconds


class _Lightning(lightning.LightningModule):
    def __init__(self, step_s):
        super().__init__()
        self.model, self.seconds = Model(step_s), []

    def training_step(self, batch, number):
        return self.model(**batch)["loss"]

    def validation_step(self, batch, number):
        self.model(**batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())

    def on_train_start(self):
        self.began = time.perf_counter()

    def on_validation_start(self):
        self.began -= time.perf_counter()

    def on_validation_end(self):
        self.began += time.perf_counter()

    def on_train_epoch_end(self):
        self.seconds.append(time.perf_counter() - self.began)
        self.began = time.perf_counter()


def with_lightning(data, step_s, epochs, advice=None):
    """It validates twice in each epoch."""
    module = _Lightning(step_s)
    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=epochs, val_check_interval=0.5, num_sanity_val_steps=0, **quiet
    )
    loader = DataLoader(data, shuffle=True, **advice.settings if advice else {"batch_size": BATCH_SIZE})
    trainer.fit(module, loader, DataLoader(Rows(4, 0), BATCH_SIZE))
    return module.seconds


class _EpochTimes(transformers.TrainerCallback):
    def __init__(self):
        self.seconds = []

    def on_train_begin(self, *_, **__):
        self.began = time.perf_counter()

    def on_epoch_end(self, *_, **__):
        self.seconds.append(time.perf_counter() - self.began)
        self.began = time.perf_counter()


def with_the_trainer(data, step_s, epochs, advice=None):
    """It accumulates four batches for each step."""
    own = {"per_device_train_batch_size": BATCH_SIZE, "dataloader_pin_memory": False}
    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
    with tempfile.TemporaryDirectory() as folder:
        options = quiet | (advice.training_arguments if advice else own)
        arguments = transformers.TrainingArguments(
            folder, num_train_epochs=epochs, gradient_accumulation_steps=4, **options
        )
        trainer = transformers.Trainer(
            Model(step_s), arguments, train_dataset=data, callbacks=[times := _EpochTimes()]
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return times.seconds
