"""What `tune` tries and decides, on made-up machines and times."""

import math
import random
from functools import partial

import pytest

from dlkit.timing.race import Lap
from dlkit.tuning import decision
from dlkit.tuning.choices import expense
from tests.tuning.simulation import ALONE, Machine


def advised(machine, **options):
    return machine.tune(**options)[0].setting


def test_waiting_data_gets_many_more_workers_than_cores_in_a_few_trials():
    choice, contest = Machine(0.23, {2: 0.01}).tune()
    assert (choice.setting.num_workers, choice.verdict) == (24, "faster")
    assert len(contest.tried) <= 3


def test_work_on_the_cpu_gets_no_more_workers_than_cores():
    assert advised(Machine(0.2, {2: 0.001}, cores=6, on_cpu=True)).num_workers == 6


@pytest.mark.parametrize("start", [0, 2, 8, 32])
def test_a_plateau_gives_its_cheapest_setting_from_any_start(start):
    assert advised(Machine(0.015, {2: 0.01}, cores=64), workers=start).num_workers == 2


def test_workers_that_pay_only_with_fewer_threads_are_tried_together_with_them():
    chosen = advised(Machine(0.02, {1: 0.012, 2: 0.011}, on_cpu=True))
    assert (chosen.num_workers, chosen.torch_threads) == (2, 1)


@pytest.mark.parametrize(
    ("surprise", "workers"),
    [({"most_readers": 6}, 6), ({"slower_in_workers": 2}, 32), ({"handover_s": 1.0}, 0)],
)
def test_trials_overrule_the_model(surprise, workers):
    assert advised(Machine(0.15, {2: 0.01}, **surprise), workers=2, budget_s=120).num_workers == workers


@pytest.mark.parametrize("slower", [1.5, 1.6])
def test_one_unlucky_trial_does_not_lose_the_best_setting(slower):
    machine = Machine(0.03, {2: 0.005}, on_cpu=True, noise=0.01, bad_luck={2: slower})
    assert advised(machine).num_workers == 2


def test_persistent_workers_are_advised_only_where_restarts_cost_something():
    assert advised(Machine(0.004, {2: 0.001}, start_s=0.5)).persistent_workers
    assert not advised(Machine(0.2, {2: 0.1}, start_s=0.01)).persistent_workers


@pytest.mark.parametrize("most", [0, 1, 2, 6])
def test_a_setting_that_fails_never_wins_and_the_most_workers_that_work_are_found(most):
    machine = Machine(0.16, {2: 0.01}, works=lambda setting: setting.num_workers <= most)
    assert advised(machine).num_workers == most


def test_batch_size_and_order_stay_unless_they_are_axes():
    _, contest = Machine(0.1, {2: 0.01}).tune()
    assert {(each.setting.batch_size, each.setting.in_order) for each in contest.tried} == {(32, True)}
    _, contest = Machine(0.1, {2: 0.01}).tune(in_order=(True, False), num_workers=(3,))
    assert {(each.setting.in_order, each.setting.num_workers) for each in contest.tried[1:]} == {
        (True, 3),
        (False, 3),
    }


def test_a_plain_gain_on_a_steady_machine_takes_two_rounds_and_still_has_an_interval():
    choice, contest = Machine(0.05, {2: 0.01}, noise=0.01).tune(2)
    assert len(contest.laps(contest.planner)[choice.setting]) == 2
    assert choice.speedup.low < choice.speedup.value < choice.speedup.high


def test_settings_that_tie_on_a_steady_machine_take_few_rounds():
    machine = Machine(1e-5, {1: 0.01, 2: 0.01}, start_s=0, noise=0.02)
    assert max(len(machine.tune(2)[1].confirming) for _ in range(100)) <= 6


NOISES = (0.02, 0.05, 0.1, 0.2)


@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.slow
def test_under_noise_verdicts_and_intervals_are_as_reliable_as_they_say(noise):
    chance, runs = random.Random(1), 250
    options = {"num_workers": (0, 1, 2, 4, 8), "persistent_workers": (False,)}
    equal = Machine(1e-5, {1: 0.01, 2: 0.01}, start_s=0, noise=noise, chance=chance)
    assert sum(equal.tune(2, **options)[0].verdict == "faster" for _ in range(runs)) <= 0.05 * runs

    held = []
    for _ in range(2 * runs):
        machine = Machine(chance.uniform(0.024, 0.06), {1: 0.01, 2: 0.01}, noise=noise, chance=chance)
        choice, contest = machine.tune(2, **options)
        truth = machine.epoch_s(contest.own) / machine.epoch_s(choice.setting)
        assert truth > 0.95
        if choice.verdict == "faster":
            held.append(choice.speedup.low <= truth <= choice.speedup.high)
    assert len(held) > runs
    assert 0.85 <= sum(held) / len(held) <= 0.98


FOUR, TWO, EIGHT = (ALONE.replace(num_workers=count) for count in (4, 2, 8))


def decide(times):
    laps = {setting: [Lap(seconds, 0.02) for seconds in own] for setting, own in times.items()}
    return decision.decide(laps, FOUR, partial(expense, FOUR))


@pytest.mark.parametrize(
    ("times", "setting", "verdict"),
    [
        ({FOUR: [10, 10.1, 9.9], EIGHT: [5, 5.1, 5]}, EIGHT, "faster"),
        ({FOUR: [10, 10.1, 9.9], EIGHT: [9.9, 10, 9.9]}, FOUR, "keep"),
        ({FOUR: [10, 10.1, 9.9], TWO: [10.05, 10, 9.95]}, TWO, "cheaper"),
        ({FOUR: [10, 10.1, 9.9], TWO: [10.5, 10, 10.4]}, FOUR, "keep"),
        ({FOUR: [10, 15, 8], EIGHT: [12, 8, 9]}, FOUR, "noisy"),
        ({FOUR: [10, 10, 10], EIGHT: [5, 5, 5], TWO: [5.05, 5.04, 5.06]}, TWO, "faster"),
        ({FOUR: [15, 15, 15], EIGHT: [3, 16, 9], TWO: [10, 10.1, 9.9]}, TWO, "faster"),
        ({FOUR: [10.2, 10.5, 9.3, 25.7, 10, 7.7], EIGHT: [5.2, 6.3, 5.8, 5.6, 6.9, 7.9]}, EIGHT, "faster"),
        ({FOUR: [10], EIGHT: [9]}, FOUR, "noisy"),
    ],
)
def test_the_verdict(times, setting, verdict):
    found = decide(times)
    assert (found.setting, found.verdict) == (setting, verdict)


def test_one_pair_of_trials_can_show_a_large_gain():
    found = decide({FOUR: [10], EIGHT: [5]})
    assert found.verdict == "faster"
    assert 1.5 < found.speedup.low < 2 < found.speedup.high


def test_a_failing_base_is_replaced_without_a_made_up_speedup():
    found = decide({TWO: [3, 3]})
    assert (found.setting, found.verdict) == (TWO, "rescue")
    assert math.isnan(found.speedup.value)


@pytest.mark.slow
def test_any_budget_and_step_end_with_times_for_the_choice_and_for_the_users_setting():
    chance = random.Random(2)
    for _ in range(300):
        load_s, step_s = (10 ** chance.uniform(-3, 1) for _ in "ab")
        machine = Machine(load_s, {2: step_s}, noise=0.05, chance=chance)
        choice, contest = machine.tune(chance.choice([0, 1, 4, 16]), budget_s=10 ** chance.uniform(-1, 1.7))
        times = contest.laps(contest.planner)
        assert {choice.setting, contest.own} <= times.keys() if choice else not times


def test_a_setting_that_gives_other_data_is_never_tried_and_the_best_of_the_rest_wins():
    choice, contest = Machine(
        0.05, {2: 0.01}, start_s=0.5, admits=lambda setting: not setting.persistent_workers
    ).tune()
    assert not any(each.setting.persistent_workers for each in contest.tried)
    assert choice.setting.num_workers == 6
