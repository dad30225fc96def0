"""The steps of a plan, as findings."""

from dlkit.common.notes import located
from dlkit.common.words import duration, lower_first, number, size
from dlkit.diagnosis.costliest import waste_in
from dlkit.diagnosis.evidence import Evidence
from dlkit.diagnosis.examining import Repeats
from dlkit.diagnosis.finding import Finding
from dlkit.racing.race import Ratio
from dlkit.rehearsal.judging import restarts
from dlkit.tuning.advice import change_in_words
from dlkit.tuning.conclusion import Conclusion, now_persistent


def of_repeats(seen: Evidence, repeats: Repeats, patched: Ratio | None, *, is_stacked: bool) -> Finding:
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


def settings_in_words(seen: Evidence, chosen: Conclusion) -> str:
    return change_in_words(chosen.before.setting, chosen.after.setting, seen.workload.ranks)


def of_settings(seen: Evidence, chosen: Conclusion, *, after_a_change: bool) -> Finding:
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
    advice = f"Use {settings_in_words(seen, chosen)}."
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
        title=f"Use {settings_in_words(seen, chosen)}",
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
