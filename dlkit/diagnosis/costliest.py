"""The line that costs most and has no better explanation, with what would help."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from dlkit.common.notes import Place, located
from dlkit.common.objects import is_library
from dlkit.common.words import duration, number, size
from dlkit.diagnosis.evidence import Evidence
from dlkit.diagnosis.finding import Finding
from dlkit.diagnosis.stages import StageTime
from dlkit.lines.listing import CACHE, Line

HEADROOM = 1.5  # a loop that could be this much faster is always told where its time goes
SLOW_S = 5e-5  # for one sample; without a step, a quicker line is no finding
WASTEFUL, WIDENED = 8, 1.9  # times the bytes that are kept, or that the line before made
OFTEN = 4  # runs of a line for one sample
WAITING = 0.5  # of a stage's time in which it uses no CPU

# What helps with a library whose cost is that of each call, or of the way that it is called.
_BY_LIBRARY = {
    "pandas": (
        "Take the columns out of pandas once, in `__init__` with `.to_numpy()`, and index plain arrays."
    ),
    "datasets": (
        'Have the dataset give arrays with `.with_format("torch")`, and do fixed work once with `.map()`.'
    ),
    "transformers": "Do that once, ahead of training and in batches, as `.map(batched=True)` does.",
    "torch.tensor": (
        "It reads a list number by number. Fill or stack a NumPy array, and use `torch.from_numpy`."
    ),
    "torch.default_collate": (
        "Give it fewer and smaller pieces, or have the dataset slice whole batches from arrays and pass "
        "`batch_size=None`."
    ),
    "torch_geometric": "Collate the batches once and keep them, or use more workers.",
}


def costly_lines(seen: Evidence, stages: Sequence[StageTime]) -> Iterator[Finding]:
    lines = [each for each in seen.examined.lines if not (each.is_cached and seen.proposal.offer)]
    if not lines or seen.headroom < HEADROOM * seen.proposal.speedup.value:
        return
    effective = {each.stage: each.effective_s for each in stages}
    if effective["handover"] > effective["fetch"] / 2 and (widening := _widening(seen)):
        yield widening
    line = max(lines, key=lambda each: each.share * effective[each.stage])
    if _is_explained(line, seen):
        return
    if math.isinf(seen.headroom) and (seen.findings or line.seconds < SLOW_S * seen.batch_size):
        return
    share, callee = line.seconds / seen.seconds("sampler", "fetch", "collate"), line.callee
    left_s = seen.metrics.batch_s / seen.proposal.speedup.value
    if len(lines) < len(seen.examined.lines) and line.share * effective[line.stage] < left_s / 5:
        return
    line = replace(line, place=_users_place(line, seen.examined.lines))
    subject = "One line" if line.place else f"`{line.source}` in `{line.where}`"
    inside = f", most of it in `{callee.name}` of {callee.package}" if callee and line.place else ""
    evidence = (
        f"{subject} takes {share:.0%} of the loading, {duration(line.seconds / seen.batch_size)} a sample"
        f"{inside}{located(line.place)}."
    )
    is_python = line.python_s > line.seconds / 2
    saves = {line.stage: line.share}
    yield Finding(
        "slow_code" if is_python else "slow_library",
        " ".join(filter(None, [evidence, waste_in(line, seen)])),
        " ".join(_what_helps(line, seen, is_python=is_python)),
        saves,
        bound=math.nan if seen.proposal.offer else seen.bound(saves),
        title=f"Speed up {_short(line)}",
    )


def _users_place(line: Line, lines: Sequence[Line]) -> Place | None:
    """For a line of a library, return the nearest of the user's own that leads to it."""
    if line.place is None:
        return None
    depth, position = line.depth + 1, next(at for at, each in enumerate(lines) if each is line)
    for each in lines[position::-1]:
        if each.depth < depth and each.place and not is_library(each.place.file):
            return each.place
        depth = min(depth, each.depth)
    return line.place


def waste_in(line: Line, seen: Evidence) -> str:
    """Say if a line makes far more than a sample holds."""
    own = [
        each.bytes
        for each in seen.examined.lines
        if each.stage == "fetch" and not each.depth and each.bytes > 0
    ]
    if line.stage != "fetch" or not own or not line.bytes >= max(WASTEFUL * own[-1], 2**18):
        return ""
    return f"It makes {size(line.bytes)} for a sample, of which {size(own[-1])} are kept."


def _is_explained(line: Line, seen: Evidence) -> bool:
    partly = {"padding"}
    if line.varies == "randomly":
        partly.add("oversized_images")
    if not seen.setting.num_workers:
        partly.add("small_tensors")
    return any(each.saves.get(line.stage, 0) > 0.5 for each in seen.findings if each.check not in partly)


def _what_helps(line: Line, seen: Evidence, *, is_python: bool) -> Iterator[str]:
    work, callee = seen.work[line.stage], line.callee
    if callee == CACHE:
        yield "That is reading from the cache. Keep less in it, such as uint8 for float32, or fewer pieces."
        return
    known = callee and (_BY_LIBRARY.get(callee.package) or _BY_LIBRARY.get(".".join(callee)))
    if line.could_be_done_once:
        yield (
            "It gives the same for every sample, so do it once, in `__init__` or on first use, and keep that."
        )
    elif waste_in(line, seen) and not line.place:
        yield "Crop or resize before it, so that it works on less."
    elif waste_in(line, seen) and line.varies != "randomly":
        yield "Read or decode only the part that is used, by seeking, by slicing or at a lower resolution."
    elif known:
        yield known
    elif is_python:
        yield "Its time is Python's own, so do it for whole arrays with NumPy or torch, in place of a loop."
    elif line.runs >= OFTEN:
        yield (
            f"It runs {number(line.runs)} times for a sample. Do it for all of them in one call, or in one "
            "pass in their order."
        )
    elif line.stage == "fetch" and work.cpu_s < WAITING * work.seconds:
        yield (
            "It mostly waits. Use more workers, read many samples in a call, or copy the data to a local "
            "disk."
        )
    elif line.varies == "randomly" and line.stage == "fetch":
        yield (
            "It is random, so no cache helps. Find a cheaper routine or transform, give it less to work on, "
            "or do it for the whole batch on the device."
        )
        yield "Or do it ahead of training: any part that is not random, or several versions to choose from."
    elif line.stage == "sampler":
        yield "Work out what is the same each time only once, in `__init__`, and draw many indices in a call."
    elif line.stage == "collate":
        yield "Do that work for the whole batch in one call, or once ahead of training."
    if line.varies == "by index" and line.stage == "fetch":
        yield "It gives the same in every epoch, so do it once ahead of training, and store the result."
    elif line.doubt and line.varies == "unknown":
        yield f"It is not cached, as {line.doubt}."
    if line.stage == "fetch" and (line.varies == "unknown" or (line.varies == "never" and line.is_bare_call)):
        yield "If it gives the same in every epoch, do it once ahead of training, and store the result."


def _widening(seen: Evidence) -> Finding | None:
    """Find the last line that makes a sample much larger, where workers have to send all of it."""
    sized = [each for each in seen.examined.lines if each.stage == "fetch" and each.bytes >= 2**10]
    for place, line in reversed(list(enumerate(sized))):
        earlier = [each for each in sized[:place] if each.depth >= line.depth] or sized[:place]
        if earlier and WIDENED * earlier[-1].bytes <= line.bytes and WIDENED * line.bytes > sized[-1].bytes:
            times, subject = line.bytes / earlier[-1].bytes, "One line" if line.place else f"`{line.source}`"
            saves = dict.fromkeys(("collate", "handover", "transfer"), 1 - 1 / times)
            return Finding(
                "slow_library",
                f"{subject} makes a sample {number(times)} times as large{located(line.place)}, and passing "
                f"a batch on from the workers then takes {duration(seen.seconds('handover'))}.",
                "Send the smaller type, such as uint8, and convert the batch in the step, on the device.",
                saves,
                bound=seen.bound(saves | {"fetch": line.share}),
                title=f"Move {_short(line)} into the step",
            )
    return None


def _short(line: Line) -> str:
    return f"line {line.place.line} of {line.place.function}" if line.place else line.source.partition("(")[0]
