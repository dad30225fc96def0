"""No loader that tune or diagnose hands out trains on other data, whatever ordinary parts it is made of.

These are a few of the compositions that the harm benchmark runs.
"""

from dataclasses import replace

import compositions
import pytest

import dlkit
from tests.rehearsal.offers import offered
from tests.routes import needs_fork

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
slow = pytest.mark.slow


def changes_without_harm(seed, call, **options):
    options |= compositions.arguments(seed, call) | {"isolation": "fork"}
    recipe = compositions.recipe(seed, curable=call is dlkit.diagnose)
    changed, found, answer = compositions.advice_on(recipe, call, **options)
    assert not found, answer
    return changed


@needs_fork
@pytest.mark.parametrize("seeds", [range(4), pytest.param(range(4, 15), marks=slow)])
def test_tune_harms_none_and_still_changes_some(seeds):
    """Each group asks for another setting at least once, so no change has to be won on the clock."""
    assert sum(changes_without_harm(seed, dlkit.tune, budget_s=6) for seed in seeds)


@needs_fork
@pytest.mark.checks("edits_its_data", "plan")
@pytest.mark.parametrize("seed", [28, pytest.param(29, marks=slow)])
def test_diagnose_hands_out_a_cache_that_gains_and_harms_none(seed):
    assert changes_without_harm(seed, dlkit.diagnose)


@needs_fork
@slow
@pytest.mark.usefixtures("remedies_win")
@pytest.mark.checks("edits_its_data", "plan")
@pytest.mark.parametrize("seed", [34, 35, 40, 41, 46, 47])
def test_other_caches_harm_none(seed):
    assert changes_without_harm(seed, dlkit.diagnose)


@needs_fork
@slow
@pytest.mark.usefixtures("remedies_win")
@pytest.mark.checks("edits_its_data", "in_memory", "hidden_batched_fetch", "lost_cache", "random_access")
def test_diagnose_hands_out_other_remedies_that_harm_none():
    assert sum(changes_without_harm(seed, dlkit.diagnose) for seed in range(24, 28)) >= 3


@slow
def test_spawned_workers_are_rehearsed_as_such():
    recipe = replace(compositions.recipe(16, ["spawn"]), workers=0, epoch="none", generator="numpy")
    loader, heart, step = compositions.compose(recipe)
    new = offered(loader, num_workers=1, multiprocessing_context="spawn").loader
    old = compositions.train(recipe, *compositions.compose(recipe))
    assert new.multiprocessing_context.get_start_method() == "spawn"
    assert not list(compositions.harms(recipe, old, compositions.train(recipe, new, heart, step)))
