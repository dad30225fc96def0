"""The ways that a trial and its workers can be started, as test parameters.

A test takes them only if the way that a process starts could change its result.
"""

import multiprocessing
import time

import pytest

import dlkit

METHODS = multiprocessing.get_all_start_methods()
needs_fork = pytest.mark.skipif("fork" not in METHODS, reason="this platform cannot fork")


def _route(isolation, workers, *marks):
    options = {"isolation": isolation, "multiprocessing_context": workers, "device": "cpu"}
    skip = pytest.mark.skipif(not {isolation, workers} <= set(METHODS), reason="not on this platform")
    return pytest.param(options, id=f"{isolation}-route-{workers}-workers", marks=[skip, *marks])


# Each spawned process imports torch, so its routes are left to `pytest -m slow`, which CI runs.
_SLOW = pytest.mark.slow
_FORK, _SPAWN = _route("fork", "fork"), _route("spawn", "fork", _SLOW)
both_routes = pytest.mark.parametrize("route", [_FORK, _SPAWN])
_SPAWNED = _route("spawn", "spawn", *[_SLOW] * ("fork" in METHODS))
both_kinds_of_worker = pytest.mark.parametrize("route", [_FORK, _SPAWNED])
every_route = pytest.mark.parametrize("route", [_FORK, _SPAWN, _SPAWNED, _route("fork", "forkserver", _SLOW)])


def sweep(data, route=None, **options):
    return dlkit.sweep(data, **({"progress": False, "device": "cpu"} | (route or {}) | options))


def planned(data=range(9), **options):
    """The rows of a sweep that has no time to measure any of them."""
    results = dlkit.sweep(data, budget_s=1e-9, progress=False, **options)
    assert set(results.status) == {"skipped"}
    return results


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited too long"
        time.sleep(0.01)


def one_row(data, route=None, **options):
    results = sweep(data, route, **options)
    assert len(results) == 1
    return results.iloc[0]
