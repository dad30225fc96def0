"""One plan: the changes to the data that keep it the same, then the settings for those, and one race."""

import math
import time
from collections.abc import Generator, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from dlkit.common.notes import Note, located
from dlkit.common.words import duration, lower_first, number, size
from dlkit.diagnosis import remedies
from dlkit.diagnosis.costliest import HEADROOM, waste_in
from dlkit.diagnosis.evidence import Evidence, Proposal
from dlkit.diagnosis.examining import Repeats
from dlkit.diagnosis.finding import LISTED_GAIN, Finding
from dlkit.rehearsal.judging import Objection, restarts
from dlkit.rehearsal.names import Change
from dlkit.rehearsal.rehearsal import Offer
from dlkit.timing.race import Ratio
from dlkit.tuning.advice import change_in_words
from dlkit.tuning.choices import choices_for
from dlkit.tuning.conclusion import Conclusion, conclude, now_persistent
from dlkit.tuning.run import TuningRun

SETTINGS_S, SETTINGS_SHARE = 6.0, 0.45  # for choosing them, and at most this much of the budget that is left
SETTINGS_BATCHES = 40  # but long enough for so many, and for the start of a few spawned workers
SMALL_SAMPLE_BYTES = 2**16  # handling such samples one by one costs more than copying them
NEARLY_ALL, MOST_EPOCHS = 0.9, 30  # a cache that holds less of its samples after so many epochs is no use
_DAMAGE = {"corrupt_samples", "edits_its_data"}  # a cache would keep it, and other workers may add to it
_SHORT = {
    "in_memory": "use TensorDataLoader",
    "hidden_batched_fetch": "fetch each batch in one call",
    "oversized_storage": "clone the views",
    "lost_cache": "use no workers",
}
_WORTH_SAYING = ("withheld", "mended", "non_blocking", "stream_reordered", "many_workers", "remade")


@dataclass(frozen=True)
class Attempt:
    """A changed loader that passed and won."""

    offer: Offer
    speedup: Ratio
    settings: Conclusion | None = None  # if they were chosen anew


def take_best_remedy(seen: Evidence) -> None:
    """Make the best remedy so far the plan, if there is none yet."""
    best = max(_winners(seen), key=lambda each: each.gain, default=None)
    if best and best.offer and not seen.proposal.offer:
        _propose(seen, Attempt(best.offer, best.speedup), [best])


def _winners(seen: Evidence) -> list[Finding]:
    return [each for each in seen.findings if each.offer and each.gain > 1 and not each.alters]


def plan(seen: Evidence) -> Iterator[Finding]:
    """Set the evidence's proposal, and yield its steps that no other check has."""
    take_best_remedy(seen)
    won = _winners(seen)
    if any(each.in_plan and each.offer and not each.offer.change.arguments for each in won):
        return  # it is another kind of loader, or needs its own setting
    parts = [each for each in won if each.offer and each.offer.change.arguments]
    base = Change(
        seen.setting,
        {name: code for each in parts if each.offer for name, code in each.offer.change.arguments.items()},
    )
    if _DAMAGE & {each.check for each in seen.findings}:
        return
    repeats = seen.examined.repeats
    if (
        repeats
        and _full_from(seen, repeats) <= MOST_EPOCHS
        and (yield from _keep_repeats(seen, repeats, base, parts))
    ):
        return
    if (found := _with_settings(seen, base)) and found.speedup.value > seen.proposal.speedup.value:
        _propose(seen, found, parts)
        if found.settings:
            yield _settings_step(seen, found.settings, after_a_change=bool(parts))


def _keep_repeats(
    seen: Evidence, repeats: Repeats, base: Change, parts: list[Finding]
) -> Generator[Finding, None, bool]:
    """Try the samples as stacked rows, and the cuts. Say whether either became the plan."""
    stacking = remedies.stacking(seen.workload.spec, seen.setting, repeats)
    stacked = _tried(seen, _on_top(stacking, base)) if stacking else None
    is_small = repeats.stacked_bytes < SMALL_SAMPLE_BYTES * repeats.samples
    cached = None
    if repeats.has_cuts:
        change = _on_top(remedies.caching(seen.setting, repeats), base)
        if not stacked or not (is_small or seen.headroom < HEADROOM * stacked.speedup.value):
            cached = _with_settings(seen, change)
        elif repeats.patch:
            cached = _tried(seen, change)
    found = max(filter(None, [stacked, cached]), key=lambda each: each.speedup.value, default=None)
    if not found or found.speedup.value <= seen.proposal.speedup.value:
        return False
    memory = repeats.stacked_bytes if found is stacked else repeats.bytes * repeats.share
    terms = f" from epoch {_full_from(seen, repeats)}, with {size(memory)} of memory"
    _propose(seen, found, parts, "cache the work that repeats", terms)
    seen.proposal = replace(seen.proposal, patch=repeats.patch if cached else "")
    yield _repeats_step(seen, repeats, cached.speedup if cached else None, is_stacked=found is stacked)
    if found.settings:
        yield _settings_step(seen, found.settings, after_a_change=True)
    return True


def _on_top(change: Change, base: Change) -> Change:
    dataset = change.arguments["dataset"].replace("$dataset", base.arguments.get("dataset", "$dataset"))
    return replace(change, arguments={**base.arguments, **change.arguments, "dataset": dataset})


def _tried(seen: Evidence, change: Change) -> Attempt | None:
    if not (offer := _passed(seen, change)):
        return None
    speedup = seen.gain_of(offer)
    return Attempt(offer, speedup) if speedup.value >= LISTED_GAIN else None


def _passed(seen: Evidence, change: Change) -> Offer | None:
    if isinstance(found := seen.offer(change), Objection):
        seen.caveats.append(Note("withheld", f"Withheld: a faster loader. {found}"))
        return None
    return found


def _with_settings(seen: Evidence, change: Change) -> Attempt | None:
    """Choose the settings for some changed data, as the best for the slow loader may not suit it."""
    offer = _passed(seen, change) if change.arguments else None
    if change.arguments and not offer:
        return None
    chosen = _tuned(seen, offer)
    if chosen and not offer:
        enough = chosen.offer and chosen.decision.speedup.value >= LISTED_GAIN
        return Attempt(chosen.offer, chosen.decision.speedup, chosen) if chosen.offer and enough else None
    if chosen and (found := _tried(seen, replace(change, setting=chosen.after.setting))):
        return replace(found, settings=chosen)
    return _tried(seen, change) if offer else None


def _tuned(seen: Evidence, offer: Offer | None) -> Conclusion | None:
    """None means that the user's setting stays. Torch's threads do, as no loader can set them."""
    if seen.study.plan.isolation == "none":
        return None
    wanted_s = max(SETTINGS_S, SETTINGS_BATCHES * seen.seconds("step"))
    wanted_s *= 1 if seen.with_workers.replace(num_workers=1).multiprocessing_context == "fork" else 3
    seconds = min(wanted_s, SETTINGS_SHARE * (seen.study.deadline - time.monotonic()))
    study, own = seen.study.changed(offer.code.adopt if offer else None, seconds), seen.setting
    study.plan = replace(study.plan, repeats=1)
    choices = choices_for(study.plan, own) | {"torch_threads": [own.torch_threads]}
    if offer and offer.change.values:  # the first epoch fills the cache, and needs the workers that it had
        choices["num_workers"] = [each for each in choices["num_workers"] if each >= own.num_workers]
    if seen.examined.follows_the_loop:
        choices["persistent_workers"] = sorted({False, own.persistent_workers})
    run = TuningRun(study, seen.rehearsal.against(own), choices, list(choices), None, seconds)
    run.run()
    seen.stop_if_late()
    with suppress(RuntimeError):  # no setting could be measured
        found = conclude(run)
        if found.decision.verdict == "faster":
            seen.caveats += [each for each in found.caveats if each.code in _WORTH_SAYING]
            return found
        seen.caveats += [each for each in found.caveats if each.code == "withheld"]
    return None


def _propose(seen: Evidence, found: Attempt, parts: list[Finding], step: str = "", terms: str = "") -> None:
    checks = {each.check for each in parts}
    seen.findings[:] = [replace(each, in_plan=each.check in checks) for each in seen.findings]
    words = [*(_SHORT[each.check] for each in parts), *filter(None, [step])]
    if found.settings:
        words.append(f"use {_settings_in_words(seen, found.settings)}")
    if any(each.later for each in parts):
        terms = " from epoch 2"
    seen.proposal = Proposal(found.offer, found.speedup, words, terms)


def _full_from(seen: Evidence, repeats: Repeats) -> float:
    """Return the first epoch whose samples have nearly all been read. A rank's epoch is only some of them."""
    share = (seen.metrics.epoch_samples or repeats.samples) / repeats.samples
    return 2 if share >= NEARLY_ALL else 1 + math.ceil(math.log(1 - NEARLY_ALL) / math.log1p(-share))


def _repeats_step(seen: Evidence, repeats: Repeats, patched: Ratio | None, *, is_stacked: bool) -> Finding:
    """`patched` is the gain of the cuts without stacking."""
    if is_stacked:
        for line in seen.examined.lines:
            line.is_cached = line.stage != "sampler"
    return Finding(
        "repeated_work",
        _what_repeats(seen, repeats, whole=is_stacked or repeats.keeps_whole),
        _how_to_keep(repeats, patched, is_stacked=is_stacked),
        speedup=seen.proposal.speedup,
        in_plan=True,
        title="Cache the work that repeats",
        loop_share=seen.study.plan.loop_share,
    )


def _settings_in_words(seen: Evidence, chosen: Conclusion) -> str:
    return change_in_words(chosen.before.setting, chosen.after.setting, seen.workload.ranks)


def _settings_step(seen: Evidence, chosen: Conclusion, *, after_a_change: bool) -> Finding:
    """Its code is for the changed data, so it is of use only with a patch."""
    own, new, measured = seen.setting, chosen.after.setting, seen.metrics
    evidence = (
        f"With {own.workers_in_words}, the loop waits for data {measured.wait_fraction:.0%} of the time."
    )
    if restarts(own) and measured.epoch_s:
        lost_s = min(measured.start_s + measured.lead_s, measured.epoch_s)
        evidence += (
            f" They restart in each epoch, which takes {duration(lost_s)} of its "
            f"{duration(measured.epoch_s)}."
        )
    advice = f"Use {_settings_in_words(seen, chosen)}."
    if after_a_change:
        evidence = "Other settings suit the changed data."
        advice = f"After the change above, {lower_first(advice)}"
    if new.persistent_workers and not own.persistent_workers:
        advice += f" {now_persistent()}"
    is_trainer = seen.workload.spec.origin.trainer is not None
    return Finding(
        "settings",
        evidence,
        advice,
        offer=chosen.offer if seen.proposal.patch or not after_a_change else None,
        speedup=chosen.decision.speedup,
        in_plan=True,
        title=f"Use {_settings_in_words(seen, chosen)}",
        own_code=seen.names.trainer_text(new) if is_trainer else "",
        loop_share=None if after_a_change else seen.study.plan.loop_share,
    )


def _what_repeats(seen: Evidence, repeats: Repeats, *, whole: bool) -> str:
    kept = [each for each in seen.examined.lines if each.is_cached]
    if not kept:
        return "Every sample is the same in every epoch."
    top = max(kept, key=lambda each: each.seconds)
    share = min(1.0, sum(each.seconds for each in kept) / seen.seconds("fetch", "collate"))
    what = "Every sample is" if whole else f"{share:.0%} of the loading makes what is"
    where = located(top.place, "most of the time goes in") or f" (most of the time goes in `{top.source}`)"
    sentences = [f"{what} the same in every epoch{where}."]
    if repeats.shared_rewrites:
        sentences.append("Some is the same for many samples, so the first epoch gains too.")
    elif top.could_be_done_once:
        sentences.append(
            "That line gives the same for every sample, so doing it once would mend the first epoch too."
        )
    if not repeats.shared_rewrites and (waste := waste_in(top, seen)):
        sentences.append(f"{waste} Making only that part would need no cache.")
    return " ".join(sentences)


def _how_to_keep(repeats: Repeats, patched: Ratio | None, *, is_stacked: bool) -> str:
    if is_stacked:
        sentences = [
            f"`.loader()` reads each sample once, keeps them all in {size(repeats.stacked_bytes)} of "
            "tensors, and then gathers each batch without workers."
        ]
        if patched and repeats.patch:
            sentences.append(
                f"`.patch` keeps the samples one by one, and gains {number(patched.value)} times."
            )
        return " ".join(sentences)
    sentences = [
        "Call `.loader()`, or apply `.patch` to your source." if repeats.patch else "Call `.loader()`."
    ]
    if repeats.whole_repeats and not repeats.patch:
        sentences.append("In a script, `dlkit.cached(dataset)` keeps whole samples.")
    sentences.append(f"The results take {size(repeats.bytes)}, once for all workers.")
    if repeats.share < 1:
        sentences.append(
            f"Only {repeats.share:.0%} of that fits in half of the free memory, and the gain is for that "
            "share."
        )
    return " ".join(sentences)
