"""The most that one call accepts. Far past these, a typing error would hang the kernel or the machine."""

LIMITS = {
    "trials": 200_000,  # settings times repeats
    "repeats": 1000,
    "samples in a batch": 2**63 - 1,  # what a results column holds
    "num_workers": 512,
    "prefetch_factor": 4096,
    "torch_threads": 1024,
    "ranks": 64,
    "workers of all ranks": 1024,
}


def within_limit(name: str, value: int) -> int:
    """Return `value`, unless it is past the limit of that name."""
    if value > (most := LIMITS.get(name, value)):
        raise ValueError(f"{name}={value:,} is past the limit of {most:,}; ask for fewer.")
    return value
