"""When a race ends and what it concludes, on made-up times."""

import random
from statistics import fmean

import pytest

from dlkit.timing.race import Lap, is_clear, is_faster, race


def duel(gain, noise, chance):
    """Return whether the candidate won, and the rounds. The machine drifts, and laps think too well of it."""
    laps, level = {"old": [], "new": []}, [1.0]

    def run_lap(name):
        level[0] *= chance.lognormvariate(0, noise / 4)
        seconds = level[0] * chance.lognormvariate(0, noise) * (gain if name == "old" else 1)
        laps[name].append(Lap(seconds, noise / 1.5))
        return True

    race(laps, run_lap, lambda: () if is_clear(*laps.values(), 1.05) else laps, least=2, most=10)
    return is_faster(*laps.values()), len(laps["old"])


@pytest.mark.parametrize(
    ("gain", "noise", "wins", "most_rounds"),
    [(2, 0.05, (1, 1), 2.1), (1.15, 0.04, (0.9, 1), 6), (1, 0.01, (0, 0.02), 3), (1, 0.2, (0, 0.02), 10)],
)
def test_a_race_stops_when_it_is_clear_and_an_equal_seldom_wins(gain, noise, wins, most_rounds):
    chance = random.Random(0)
    won, rounds = map(fmean, zip(*(duel(gain, noise, chance) for _ in range(400)), strict=True))
    assert wins[0] <= won <= wins[1]
    assert rounds <= most_rounds


@pytest.mark.parametrize(("budget", "laps"), [(-5, 2), (0, 2), (3, 2), (4, 4), (7, 6), (99, 10)])
def test_the_first_round_is_always_run_and_another_only_if_it_fits(budget, laps):
    run = []
    race("ab", lambda name: not run.append(name), least=5, most=5, left_s=lambda: budget - len(run))
    assert len(run) == laps


def test_a_candidate_that_fails_or_is_decided_leaves_and_the_rest_go_on():
    run = []
    race("abcd", lambda name: run.append(name) or name != "d", lambda: "abd", least=2, most=5)
    assert [run.count(name) for name in "abcd"] == [5, 5, 2, 1]
