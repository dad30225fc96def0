"""A clock that moves only when told to, and loaders that take time on it."""

import time

import pytest
import torch
from torch.utils.data import DataLoader

from tests import zoo


class FakeTime:
    def __init__(self):
        self.now = 10**15

    def sleep(self, seconds):
        self.now += round(seconds * 1e9)

    def loader(self, batches, wait_s, batch_size=4, slow=None, **options):
        """A batch takes `wait_s`, and the indices in `slow` take their seconds on top."""

        def read(index):
            self.sleep(wait_s / batch_size + (slow or {}).get(index, 0))
            return torch.tensor(index)

        return DataLoader(zoo.Made(read, batches * batch_size), batch_size, **options)

    def train(self, loader, step_s, every=1):
        for number, _ in enumerate(loader, 1):
            self.sleep(step_s * (number % every == 0))


@pytest.fixture
def clock(monkeypatch):
    fake = FakeTime()
    monkeypatch.setattr(time, "perf_counter_ns", lambda: fake.now)
    return fake
