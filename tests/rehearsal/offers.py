"""What tune asks of a setting before it may advise it. No trial runs, so no result depends on a speed."""

from types import SimpleNamespace

from dlkit.common.notes import Failure
from dlkit.rehearsal.names import Change, Names
from dlkit.rehearsal.rehearsal import Offer, Rehearsal
from dlkit.study.study import open_study
from dlkit.study.sweep import plan_for


def _verdict(loader, plan, options):
    own = plan.own.replace()
    setting = own.replace(**options)
    with open_study(plan) as study:
        if plan.workload.is_stream and isinstance(wrong := study.guards.verdict(setting), Failure):
            return wrong
        return Rehearsal(study, Names(loader, plan.workload), own).offer(Change(setting))


def offered(loader, **options):
    """Return what is handed out for the loader at another setting."""
    found = _verdict(loader, plan := plan_for(loader, device="cpu"), options)
    assert isinstance(found, Offer), str(found)
    notes = " ".join(map(str, found.notes))
    return SimpleNamespace(loader=found.code.make(plan.workload.spec), code=found.code.shown, notes=notes)


def withheld(loader, **options):
    """Return why the loader is not offered at another setting."""
    found = _verdict(loader, plan_for(loader, device="cpu"), options)
    assert not isinstance(found, Offer), found.code.text
    return str(found)


def points_to_the_loader(advice):
    """Say whether the headline does, whichever setting won on the clock."""
    return ".loader()" in str(advice).partition("\n\n")[0]


def pasted(code, **variables):
    """Return the loader that some code makes when it is run twice, as a cell may be."""
    assert code
    for _ in range(2):
        exec(code, variables)
    return variables["loader"]
