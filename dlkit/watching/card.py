"""What a watch's card says."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from dlkit.common import distributed
from dlkit.common.cards import Card
from dlkit.common.scrubbing import excerpt
from dlkit.common.words import NAMED_INDICES, duration, number, plural
from dlkit.timing.costs import STALL_S
from dlkit.watching.record import Record, Totals
from dlkit.watching.session import Session
from dlkit.watching.stalls import Stall
from dlkit.watching.whole import Whole, whole_gain

NO_HEADROOM = 1.05
NO_STEP_S = 2e-4  # a loop with shorter steps does no training
COSTLY_SHARE = 0.05  # of the whole loop
SHOWN_STALLS = SHOWN_LOADERS = 3


def watch_card(session: Session, records: Sequence[Record], label: str | None, *, alone: bool) -> Card:
    """Describe the whole loop, the loader that took longest, the longest stalls and the other loaders.

    `alone` says that these are not all of the run's loaders.
    """
    title = f"{label}: " if label else ""
    if not records:
        return _empty(session, title)
    whole, first = session.whole(), records[0]
    histories = {record: record.read() for record in records}
    totals = histories[first].totals
    facts = [("Watched", duration(whole.seconds)), ("Loader", first.name)]
    if first.rank > 0 or first.ranks > 1 or distributed.is_launched():
        facts.append(("Rank", str(first.rank)))
    if totals.batches:
        facts += [
            ("Batches", f"{totals.batches:,} in {plural(first.epochs, 'epoch')}"),
            ("Samples/s", number(totals.samples_per_s)),
            ("Mean wait", duration(totals.wait_s / totals.batches)),
            ("Mean step", duration(totals.mean_step_s)),
        ]
    facts.append(("Stalls", f"{sum(history.totals.stalls for history in histories.values()):,}"))

    stalls = [(record, each) for record, history in histories.items() for each in history.stalls]
    longest = sorted(stalls, key=lambda pair: -pair[1].seconds)[:SHOWN_STALLS]
    remarks = [describe_stall(stall, record.name if len(records) > 1 else "") for record, stall in longest]
    remarks += [*_suspects(histories[first].stalls), *_pauses(whole, first), *_notes(first, totals)]
    # A thread that fetches ahead waits beside the loop, and not as part of it.
    waits = {
        each: histories[each].totals.wait_s for each in records if each.in_background == first.in_background
    }
    for place, record in enumerate(records):
        own, share = histories[record].totals, whole.share(waits.get(record, 0))
        if share >= COSTLY_SHARE:
            remarks.append(_next_step(record, share, first=not place, among_others=len(records) > 1))
        elif 0 < place <= SHOWN_LOADERS:
            batches = plural(own.batches, "batch")
            remarks.append(
                f"Also {record.name}: {batches} in {duration(own.seconds)}, {own.wait_fraction:.0%} of it "
                "waiting."
            )
    share = whole.share(sum(waits.values()))
    verdict = _verdict(first.name if alone else "data", share, totals, whole)
    if longest and not (stuck := longest[0][1]).ended and whole.share(stuck.seconds) > 0.5:
        verdict = (
            f"The loop was stuck for {duration(stuck.seconds)}, "
            f"{'in a step' if stuck.cause == 'loop' else 'waiting for data'}."
        )
    elif first.in_background:
        verdict = f"Another thread waited for data {share:.0%} of the time."
    return Card(headline=title + verdict, facts=facts, notes=[each for each in remarks if each])


def _empty(session: Session, title: str) -> Card:
    if session.had_children:
        why = (
            "Other processes did work in this block, and a watch sees only its own. If they train, as with "
            "ddp_notebook or torch.multiprocessing.spawn, watch inside the function that they run, or train "
            "on one device for a minute."
        )
        return Card(headline=f"{title}No batch has been seen in this process.", notes=[why])
    return Card(
        headline=f"{title}No batch has been seen.",
        notes=["A `with` block sees torch's DataLoaders only. For any other loader, loop over this:"],
        code="run = dlkit.watch(iterable)\nfor batch in run:\n    ...",
    )


def _verdict(what: str, share: float, first: Totals, whole: Whole) -> str:
    waited = f"The loop waited for {what} {share:.0%} of the time"
    if not first.batches:
        return f"{waited}, and has had no batch."
    if first.mean_step_s < NO_STEP_S and whole.share(whole.paused_s) < COSTLY_SHARE:
        return f"{waited}, and did next to nothing with its batches."
    if (headroom := whole_gain(math.inf, share)) < NO_HEADROOM:
        return f"{waited}, so {'loading' if what == 'data' else 'that'} does not hold it back."
    return f"{waited}, and could be {number(headroom)} times as fast."


def _pauses(whole: Whole, first: Record) -> Iterator[str]:
    if (share := whole.share(whole.paused_s)) < COSTLY_SHARE:
        return
    start, end = max(whole.pauses, key=lambda pause: pause[1] - pause[0])
    when = f"from {duration(start)} on" if start > STALL_S else "at the start"
    yield (
        f"Pauses outside the epochs, such as set-up and checkpoints, took {share:.0%} of the time. The "
        f"longest took {duration(end - start)}, {when}."
    )
    if first.epochs == 1 and end == whole.spans[-1][1] and whole.share(end - start) > 0.5:
        yield "If the loop reuses batches, as itertools.cycle does, give that to `dlkit.watch(iterable)`."


def _next_step(record: Record, share: float, *, first: bool, among_others: bool) -> str:
    cost = f"Waiting for {record.name} took {share:.0%} of the time." if among_others else ""
    if record.source is None or record.in_background:
        return cost
    if not first:
        return f"{cost} Look at it with `dlkit.diagnose(run.only({record.name!r}))`."
    calls = "Pass this run to `dlkit.diagnose` to learn why it waits, or to `dlkit.tune` for what to set."
    return f"{cost} {calls}".strip()


def describe_stall(stall: Stall, loader: str) -> str:
    seconds = duration(stall.seconds)
    epoch = f"epoch {stall.epoch} of {loader}" if loader else f"epoch {stall.epoch}"
    known, indices = stall.indices or [], ""
    if known:
        more = f" and {len(known) - NAMED_INDICES:,} more" if len(known) > NAMED_INDICES else ""
        indices = f" (indices {excerpt(', '.join(map(str, known[:NAMED_INDICES])), 80)}{more})"
    if stall.cause == "loop":
        ending = "." if stall.ended else ", without asking for another."
        return f"The loop itself took {seconds} after batch {stall.batch:,} in {epoch}{indices}{ending}"
    what = f"the start of {epoch}" if stall.cause == "restart" else f"batch {stall.batch:,} in {epoch}"
    if not stall.ended:
        return f"Waited {seconds} for {what}{indices}, without getting it."
    return f"Waited {seconds} for {what}{indices if stall.cause == 'data' else ''}."


def _suspects(stalls: Sequence[Stall]) -> Iterator[str]:
    """Name the one index that stalled batches share most, if a shuffle has singled it out."""
    stalls = [stall for stall in stalls if stall.cause == "data"]
    counts = Counter(
        index for stall in stalls for index in {each for each in stall.indices or () if type(each) is int}
    )
    (index, most), (_, next_most) = [*counts.most_common(2), (0, 0), (0, 0)][:2]
    if most > max(2, next_most):
        yield f"Index {index} was in {most:,} of the stalled batches."


def _notes(first: Record, totals: Totals) -> Iterator[str]:
    if first.in_background:
        yield (
            "This loader ran in another thread. If that thread only fetches ahead for your loop, these are "
            "its waits and not the loop's: use `dlkit.watch(iterable)` on what the loop iterates."
        )
    if first.subclass:
        yield (
            f"What {first.subclass} itself does to each batch counts as the step. To count it as waiting, "
            "loop over `dlkit.watch(loader)`."
        )
    if first.interleaved > totals.batches / 2:
        yield "The loop also takes batches from another loader for each step, and those waits come on top."
    if first.epochs > 2 and first.epochs == totals.batches:
        yield "Each batch began a new epoch, as `next(iter(loader))` does. Make the iterator once."
    if first.device != "cpu":
        yield f"Times are those of {first.device}: a wait counts only while it had no work queued."
    repeats = (
        len(first.orders) > 1 and first.orders[0] and all(each == first.orders[0] for each in first.orders)
    )
    if repeats and first.source and first.source.setting.shuffle:
        yield (
            "Every epoch had the same order, although the loader shuffles. A DistributedSampler needs "
            "`sampler.set_epoch(epoch)` before each epoch; otherwise look for a seed that is set again."
        )
