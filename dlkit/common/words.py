"""Figures and words as they are written in notes and files."""

from collections.abc import Sequence

NAMED_INDICES = 8  # of slow samples, in one sentence
SEPARATORS = "\t,;|"


def number(value: float) -> str:
    """Write three significant digits, with no exponent at everyday sizes: 0.0123, 45.6, 7,890."""
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.0f}" if abs(rounded) >= 100 else f"{rounded:g}"


def short(value: float, digits: int = 3) -> str:
    """Write a number where there is little room: 950, 1.2k, 15M."""
    unit, suffix = (1e6, "M") if abs(value) >= 1e6 else (1e3, "k") if abs(value) >= 1e3 else (1, "")
    return number(float(f"{value / unit:.{digits}g}") + 0.0) + suffix


def duration(seconds: float) -> str:
    """Write a length of time in the unit that suits it."""
    return durations([seconds])[0]


def durations(seconds: Sequence[float]) -> list[str]:
    """Write lengths of time in one unit, which suits the longest."""
    units = (("h", 3600, 7200), ("min", 60, 120), ("s", 1, 1), ("ms", 1e-3, 1e-3))
    unit, scale = next(((unit, scale) for unit, scale, least in units if max(seconds) >= least), ("µs", 1e-6))
    return [f"{number(each / scale)} {unit}" for each in seconds]


def size(count: float) -> str:
    """Write a number of bytes."""
    units = (("GiB", 2**30, 2**30), ("MiB", 2**20, 2**19), ("KiB", 2**10, 2**10))
    unit, scale = next(((unit, scale) for unit, scale, least in units if count >= least), ("bytes", 1))
    return f"{number(count / scale)} {unit}"


def plural(count: int, noun: str) -> str:
    """Write a count with its noun."""
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun == "batch" else "s")


def in_series(parts: Sequence[str]) -> str:
    """Write "a, b and c"."""
    return " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))


def lower_first(sentence: str) -> str:
    return sentence[:1].lower() + sentence[1:]


def separator_in(line: str) -> str:
    """Return the likeliest separator of a file whose first line this is."""
    return max(SEPARATORS, key=line.count)
