"""A real distributed loop, for torchrun: `ddp.py DATA WORKERS...` prints samples a second at each count."""

import json
import os
import subprocess
import sys
import time
import warnings

import torch.distributed as dist
import workloads
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

BATCH_SIZE = 16
# Each dataset, the seconds that a GPU would take for a step, and the batches to time over all ranks.
DATA = {
    "waiting": (lambda: workloads.Waiting(0.008, 200_000), 0.04, 96),
    "jpegs": (lambda: workloads.jpegs(200_000), 0.02, 96),
}


def make_step(name, wrap=lambda model: model):
    train = workloads.trainer(wrap(workloads.mlp(64)), lambda inputs: inputs.flatten(1)[:, :64].float())

    def step(batch):
        time.sleep(DATA[name][1])
        train(batch)

    return step


def samples_per_s(dataset, step, workers, batches):
    loader = DataLoader(dataset, BATCH_SIZE, sampler=DistributedSampler(dataset), num_workers=workers)
    rounds = max(1, workers)
    warm_up, timed = 2 * rounds + 4, max(2, batches // rounds) * rounds
    for number, batch in enumerate(loader, 1):
        step(batch)
        if number == warm_up:
            began = time.perf_counter()
        if number == warm_up + timed:
            return timed * BATCH_SIZE * dist.get_world_size() / (time.perf_counter() - began)
    raise ValueError("the dataset is too short")


def launch(name, ranks, counts):
    """Run this file under torchrun, with gloo on loopback."""
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={ranks}",
        "--rdzv-backend=c10d",
    ]
    command += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", __file__, name, *map(str, counts)]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True, timeout=900)
    return dict(zip(counts, json.loads(done.stdout.splitlines()[-1]), strict=True))


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "This DataLoader will create")
    dist.init_process_group("gloo")
    make, _, batches = DATA[sys.argv[1]]
    dataset, step = make(), make_step(sys.argv[1], nn.parallel.DistributedDataParallel)
    rates = []
    for workers in map(int, sys.argv[2:]):
        rates.append(samples_per_s(dataset, step, workers, batches // dist.get_world_size()))
        dist.barrier()
    if not dist.get_rank():
        print(json.dumps(rates))
    dist.destroy_process_group()
