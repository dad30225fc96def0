"""This process's place in a distributed job, if it has one."""

import os

import torch.distributed


def rank() -> int:
    return torch.distributed.get_rank() if _in_a_group() else _from_environment("RANK") or 0


def local_ranks() -> int:
    """Return how many ranks share this machine. Where no launcher says, they all do."""
    return _from_environment("LOCAL_WORLD_SIZE") or (
        torch.distributed.get_world_size() if _in_a_group() else 1
    )


def is_launched() -> bool:
    return _in_a_group() or "TORCHELASTIC_RUN_ID" in os.environ


def _in_a_group() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _from_environment(name: str) -> int | None:
    return int(value) if (value := os.environ.get(name, "")).isdecimal() else None
