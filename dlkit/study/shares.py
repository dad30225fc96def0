"""What samplers draw from, and each rank's share of that."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from torch.utils.data import DistributedSampler, RandomSampler, SequentialSampler, SubsetRandomSampler

# The attributes by which a sampler knows its rank and the number of ranks.
_RANK_NAMES = (("rank", "num_replicas"), ("rank", "world_size"), ("process_index", "num_processes"))


class Share:
    """One in every `ranks` of what a sampler yields. The last few repeat, so that all ranks get as many."""

    def __init__(self, sampler: Any, rank: int, ranks: int) -> None:
        self.sampler, self._rank, self._ranks = sampler, rank, ranks

    def __iter__(self) -> Iterator[Any]:
        keys = iter(self.sampler)
        while group := list(islice(keys, self._ranks)):
            yield group[self._rank % len(group)]

    def __len__(self) -> int:
        return math.ceil(len(self.sampler) / self._ranks)


def give_rank(sampler: Any, rank: int, ranks: int) -> bool:
    """Tell a copy of a distributed sampler, or of one that wraps it, its rank. Say whether it is one."""
    while fields := getattr(sampler, "__dict__", None):
        if isinstance(sampler, DistributedSampler) and sampler.num_replicas % ranks:
            each = len(fields["dataset"]) / ranks
            sampler.num_samples = math.floor(each) if sampler.drop_last else math.ceil(each)
            sampler.num_replicas, sampler.total_size = ranks, sampler.num_samples * ranks
        for own, count in _RANK_NAMES:
            if own in fields and type(fields.get(count)) is int and not fields[count] % ranks:
                fields[own] = rank
                return True
        sampler = fields.get("sampler")
    return False


def key_pool(sampler: Any) -> Sequence[Any] | None:
    """Return the keys that one of torch's samplers draws from, without the cost of drawing an epoch."""
    if type(sampler) is Share:
        return key_pool(sampler.sampler)
    if type(sampler) in (SequentialSampler, RandomSampler):
        return range(len(sampler.data_source))
    if type(sampler) is DistributedSampler:
        return range(len(vars(sampler)["dataset"]))
    return sampler.indices if type(sampler) is SubsetRandomSampler else None
