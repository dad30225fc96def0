"""No loader that tune or diagnose hands out trains on other data, whatever ordinary parts it is made of."""

from functools import cache

import compositions
import pytest

import dlkit
from tests.routes import METHODS, needs_fork

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def harms(seed, call, methods, budget_s):
    options = compositions.arguments(seed, call) | ({"budget_s": budget_s} if call is dlkit.tune else {})
    recipe = compositions.recipe(seed, methods, curable=call is dlkit.diagnose)
    changed, found, answer = compositions.advice_on(recipe, call, **options)
    assert not found, answer
    return changed


@cache
def tuned(seed):
    return harms(seed, dlkit.tune, ["fork"], 4)


@needs_fork
@pytest.mark.parametrize("seed", range(24))
def test_tune_harms_none(seed):
    tuned(seed)  # which asserts that


@needs_fork
def test_tune_still_changes_many():
    assert sum(map(tuned, range(24))) >= 6


@needs_fork
@pytest.mark.checks("edits_its_data", "plan")
@pytest.mark.parametrize(
    "seed", [28, 29, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (34, 35, 40, 41, 46, 47))]
)
def test_diagnose_hands_out_a_cache_that_harms_none(seed):
    assert harms(seed, dlkit.diagnose, ["fork"], None)


@needs_fork
@pytest.mark.slow
@pytest.mark.checks("edits_its_data", "in_memory", "hidden_batched_fetch", "lost_cache", "random_access")
def test_diagnose_hands_out_other_remedies_that_harm_none():
    assert sum(harms(seed, dlkit.diagnose, ["fork"], None) for seed in range(24, 28)) >= 3


@pytest.mark.slow
def test_spawned_workers_are_rehearsed_as_such():
    assert "spawn" in METHODS
    harms(16, dlkit.tune, ["spawn"], 90)
