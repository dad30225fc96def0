"""Whether two loaders that the user made give the same data."""

from functools import partial
from hashlib import blake2b
from itertools import chain, islice

from dlkit.checks.reader import MOST_KEYS
from dlkit.common.setting import Setting
from dlkit.rehearsal import judging
from dlkit.rehearsal.judging import Harm
from dlkit.rehearsal.recording import Log
from dlkit.rehearsal.rehearsal import Rehearsal
from dlkit.study.context import TrialContext

_DOUBTS = {Harm.FAILS, Harm.UNSURE_OF_WORKERS, Harm.UNSURE_OF_PERSISTENCE}


def same_output(baseline: Rehearsal, other: Rehearsal) -> bool | None:
    """None means that it cannot be told."""
    one, two = (each.study.plan.workload.spec for each in (baseline, other))
    if baseline.study.plan.isolation == "none" or one.is_stream != two.is_stream:
        return None
    if baseline.own.shuffle != other.own.shuffle:
        return False
    same_keys = one.is_stream or _same_indices(baseline, other)

    def logs(turn: int) -> tuple[Log, Log] | None:
        own = baseline.log(baseline.own, turn=turn)
        other.given_script = baseline.script
        new = other.log(other.own, turn=turn)
        return (own, new) if isinstance(own, Log) and isinstance(new, Log) else None

    if same_keys is False:
        return False
    if not (first := logs(0)):
        return None
    found = list(judging.objections(*first, other.own, partial(logs, 1), may_unfreeze=True))
    if one.is_stream:
        found += judging.stream_length(*first, baseline.own, other.own, None)
    harms = {each.code for each in found if not each.tolerable} - {Harm.VIEWS}
    if harms - _DOUBTS:
        return False
    unread = one.is_stream and one.dataset is not two.dataset and not judging.is_whole(first[0])
    return None if harms or unread else same_keys


def _same_indices(baseline: Rehearsal, other: Rehearsal) -> bool | None:
    if baseline.study is other.study:  # they have one sampler
        return True
    own, new = (each.study.probe(partial(_digests, each.own), 2) for each in (baseline, other))
    if own and new and (own == new or len(set(own)) == 1):
        return own == new
    return None


def _digests(setting: Setting, context: TrialContext) -> list[bytes]:
    """Digest the indices of two epochs, or of their starts, whatever their order."""
    found = []
    for context.seed in range(2):
        loader = context.loader_alone(setting)
        keys = loader.sampler if loader.batch_sampler is None else chain.from_iterable(loader.batch_sampler)
        found.append(blake2b(str(sorted(map(str, islice(keys, 10 * MOST_KEYS)))).encode()).digest())
    return found
