"""Datasets that misbehave, and honest ones that look as if they might. Spawned workers can import them."""

import itertools
import os
import random
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info


class Made(Dataset):
    """Sample i is make(i), after a wait."""

    def __init__(self, make=torch.tensor, length=100_000, wait=0.0):
        self.make, self.length, self.wait = make, length, wait

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if self.wait:
            time.sleep(self.wait)
        return self.make(index)


class Stream(IterableDataset):
    """Yields make(i) for each i of an optionally sharded range."""

    def __init__(self, make=torch.tensor, length=None, *, sharded=True, wait=0.0):
        self.make, self.length, self.sharded, self.wait = make, length, sharded, wait

    def __iter__(self):
        info = get_worker_info() if self.sharded else None
        start, step = (info.id, info.num_workers) if info else (0, 1)
        for index in itertools.islice(itertools.count(), start, self.length, step):
            if self.wait:
                time.sleep(self.wait)
            yield self.make(index)


class Shards(IterableDataset):
    def __init__(self, shards=2, each=400):
        self.shards, self.each = shards, each

    def __iter__(self):
        info = get_worker_info()
        for shard in range(self.shards)[slice(info.id, None, info.num_workers) if info else slice(None)]:
            for index in range(self.each):
                time.sleep(0.001)
                yield shard * self.each + index


class Once(IterableDataset):
    def __init__(self, length):
        self.items = iter(list(range(length)))

    def __iter__(self):
        return self.items


class OpenFile(Dataset):
    """Reads by seek and read from one file, opened early."""

    ROW = 4096

    def __init__(self, path, rows=512, buffering=-1):
        Path(path).write_bytes(np.arange(rows * self.ROW // 4, dtype=np.int32).tobytes())
        self.file, self.rows = Path(path).open("rb", buffering=buffering), rows  # noqa: SIM115

    def __len__(self):
        return self.rows

    def __getitem__(self, index):
        self.file.seek(index * self.ROW)
        return torch.frombuffer(bytearray(self.file.read(self.ROW).ljust(self.ROW)), dtype=torch.int32)


class OwnGenerator(Made):
    def __init__(self, chance=1.0):
        super().__init__(wait=0.0005)
        self.rng, self.chance = np.random.default_rng(0), chance

    def __getitem__(self, index):
        noise = self.rng.random(4) if self.rng.random() < self.chance else np.zeros(4)
        return super().__getitem__(index) + torch.from_numpy(noise), index


class Batched(Made):
    """A fixed cost for each call, however many samples it fetches."""

    def __getitem__(self, index):
        return self.__getitems__([index])[0]

    def __getitems__(self, indices):
        time.sleep(0.01)
        return list(indices)


class ColdCache(Dataset):
    """Slow the first time that any process reads an index."""

    def __init__(self, folder, length=160):
        self.folder, self.length = Path(folder), length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        mark = self.folder / str(index)
        time.sleep(0.002 if mark.exists() else 0.02)
        mark.touch()
        return index


class Strings(Dataset):
    def __init__(self, length=1_000_000):
        self.names = [f"folder/{index:09d}/a-long-enough-file-name.jpg" for index in range(length)]

    def __len__(self):
        return len(self.names)

    def __getitem__(self, index):
        return len(self.names[index])


@dataclass
class Packed:
    values: torch.Tensor


def in_workers(action, index):
    if get_worker_info():
        action()
    return index


def kill_self(number):
    os.kill(os.getpid(), number)


def block():
    threading.Event().wait()


def mark_and_block(path):
    path.touch()
    block()


def fail_at_37(index):
    if index == 37:
        raise KeyError("no label for this one")
    return index


def ragged(index):
    return torch.zeros(1 + index % 5)


def many_tensors(index):
    return [torch.zeros(1) for _ in range(400)]


def augmented(index):
    return index + torch.rand(3) + np.random.rand() + random.random(), index


def slow_start(worker):
    time.sleep(0.5)


def linger(mark, worker):
    """Keep a worker from exiting for five minutes, and leave a mark if it was given that long."""
    threading.Timer(300, mark.touch).start()


class SlowAtFirst(Made):
    """A new process reads slowly for a while, whatever the index, as if the machine were busy."""

    def __init__(self):
        super().__init__(length=20_000)
        self.reads = {}

    def __getitem__(self, index):
        reads = self.reads[os.getpid()] = self.reads.get(os.getpid(), 0) + 1
        time.sleep(0.005 if reads < 24 else 0.0005)
        return index
