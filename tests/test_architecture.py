"""The rules in dlkit/README.md that a reviewer could miss."""

import ast
import re
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch.utils.data import _utils

import dlkit

ROOT = Path(dlkit.__file__).parent
ORDER = re.findall(r"^\| `(\w+)` \|", (ROOT / "README.md").read_text(encoding="utf-8"), re.M)
MODULES = sorted(ROOT.glob("*/*.py"))
# Public names that only look private: those of namedtuple, IPython, and the exit that skips clean-up.
PUBLIC = re.compile(r"_(fields|make|replace|exit|repr_\w+_|ipython_display_)|__\w+__")


def nodes(module):
    return ast.walk(ast.parse(module.read_text(encoding="utf-8")))


def imported(module):
    for node in nodes(module):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{each.name}" for each in node.names)
        elif isinstance(node, ast.Import):
            yield from (each.name for each in node.names)


def test_imports_run_one_way():
    assert {module.parent.name for module in MODULES} == set(ORDER)
    backwards = [
        (module.name, name)
        for module in MODULES
        for name in imported(module)
        if name.startswith("dlkit.") and ORDER.index(name.split(".")[1]) > ORDER.index(module.parent.name)
    ]
    assert not backwards


def test_processes_know_no_figure():
    assert not [n for m in ROOT.glob("process/*.py") for n in imported(m) if n.startswith("dlkit.timing")]


def test_the_explorer_reaches_the_advisers_through_one_file():
    advisers = ("dlkit.rehearsal", "dlkit.tuning", "dlkit.diagnosis")
    knowing = {m.stem for m in ROOT.glob("ui/*.py") if any(n.startswith(advisers) for n in imported(m))}
    assert knowing == {"advising", "report"}


def test_other_libraries_private_names_are_in_one_file():
    def private(module):
        yield from (name for name in imported(module) if re.search(r"\._[^_]", name))
        for node in nodes(module):
            foreign = isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls")
            if foreign and node.attr.startswith("_") and not PUBLIC.fullmatch(node.attr):
                yield node.attr

    assert [module.name for module in MODULES if any(private(module))] == ["internals.py"]


def constants(module):
    """Those that only pass another module's on are left out, and so are type variables."""
    for node in ast.parse(module.read_text(encoding="utf-8")).body:
        if isinstance(node, ast.Assign):
            passed_on = {each.attr for each in ast.walk(node.value) if isinstance(each, ast.Attribute)}
            names = {each.id for each in ast.walk(node.targets[0]) if isinstance(each, ast.Name)}
            yield from (name for name in names - passed_on if name.isupper() and len(name) > 1)


def test_a_constants_name_has_one_meaning():
    counts = Counter(name for module in MODULES for name in constants(module))
    assert set(counts.values()) == {1}, [name for name, count in counts.items() if count > 1]


def test_a_name_that_torch_lacks_is_reported_with_the_versions_tested(monkeypatch):
    monkeypatch.delattr(_utils.worker, "ExceptionWrapper")
    with pytest.raises(RuntimeError, match=r"worker\.ExceptionWrapper.*tested on torch 2\.7 to") as error:
        dlkit.sweep(range(9), progress=False)
    assert f"missing in torch {torch.__version__}" in str(error.value)
