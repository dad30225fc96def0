"""A changed loader as code: what is printed, rehearsed, timed and handed out is this one text."""

import ast
import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from types import SimpleNamespace
from typing import Any

from dlkit.common.objects import walk
from dlkit.rehearsal import recipes
from dlkit.spec.loader import LoaderSpec, as_data_loader
from dlkit.study.context import TrialContext

BLANK = "YOUR_"  # begins the name of an object that the user has no variable for

# What code may name, besides all that the recipes define and import.
_IMPORTS = """
import dlkit
from dlkit.process.workers import ByValueContext
from functools import partial
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, SequentialSampler
from torch.utils.data import default_collate, default_convert
from torchdata.stateful_dataloader import StatefulDataLoader
"""


@dataclass(frozen=True)
class Code:
    """A statement that makes a loader out of the user's objects."""

    call: str
    target: str  # the variable that it assigns
    variables: Mapping[str, str]  # the role of each of the user's names in it, as `_value_of` knows them
    torch_threads: int | None = None
    # False if the text would not work in the user's process. It then runs with importable recipes, and with
    # a stand-in for the constructor of the user's class.
    pastes: bool = True
    values: Mapping[str, Any] = field(default_factory=dict)

    @property
    def text(self) -> str:
        threads = "" if self.torch_threads is None else f"torch.set_num_threads({self.torch_threads})\n"
        return "\n\n".join(filter(None, [header(threads + self.call, self.variables), threads + self.call]))

    @property
    def shown(self) -> str:
        """The text if it can be pasted as it stands, or else nothing."""
        has_blank = any(name.startswith(BLANK) for name in self.variables)
        return self.text if self.pastes and not has_blank else ""

    def make(self, own: LoaderSpec) -> Any:
        """Return the loader, with recipes that any worker can import."""
        namespace: dict[str, Any] = {}
        exec(header(self.call, self.variables), namespace)
        namespace |= {name: value for name, value in vars(recipes).items() if name in namespace}
        return self._call(own, namespace, times=1)

    def run(self, own: LoaderSpec, times: int = 1) -> Any:
        """Return the loader that the user gets by running the text so many times, or else from `make`."""
        if not self.pastes:
            return self.make(own)
        namespace = {"__name__": "__main__"}
        exec(self.text.removesuffix(self.call), namespace)
        return self._call(own, namespace, times)

    def adopt(self, context: TrialContext) -> None:
        """Have a job use this loader in place of the user's."""
        loader = as_data_loader(self.run(context.workload.spec))
        context.workload = replace(context.workload, spec=LoaderSpec.of(loader))

    def _call(self, own: LoaderSpec, namespace: dict[str, Any], times: int) -> Any:
        namespace |= {name: _value_of(role, own) for name, role in self.variables.items()}
        namespace |= self.values
        if "dlkit" in namespace:  # the dataset came from this very call, and listing a folder again is slow
            fast = namespace["dlkit"].TensorDataLoader
            namespace["dlkit"] = SimpleNamespace(open_dataset=lambda _: own.dataset, TensorDataLoader=fast)
        for _ in range(times):
            exec(self.call, namespace)
        return namespace[self.target]


def _value_of(role: str, own: LoaderSpec) -> Any:
    if role == "loader":
        return own.replace(own.setting.replace(num_workers=0)).build()
    known = {"class": own.kind, "constructor": own.construct, "source": None, **own.parts}
    return known[role] if role in known else dict(walk(own.sample_makers))[role]


def header(body: str, defined: Mapping[str, object]) -> str:
    """Write the imports and the recipes that some code needs."""
    known, needed = _definitions(), set[str]()
    new = (_names(body) & known.keys()) - defined.keys()
    while new:
        needed |= new
        new = ({name for each in new for name in _names(known[each])} & known.keys()) - needed
    sources = [source for name, source in known.items() if name in needed]
    imports = [source for source in sources if source.startswith(("import ", "from "))]
    members: dict[str, list[str]] = {}
    for line in sorted(imports, key=lambda line: (line.startswith("from"), line)):
        head, _, member = line.rpartition(" ") if line.startswith("from") else (line, "", "")
        members.setdefault(head, []).append(member)
    lines = "\n".join(f"{head} {', '.join(names)}".strip() for head, names in members.items())
    return "\n\n".join(filter(None, [lines, *(each for each in sources if each not in imports)]))


def _names(code: str) -> set[str]:
    return {node.id for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Name)}


class _Untyped(ast.NodeTransformer):
    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.returns = None
        for argument in node.args.args:
            argument.annotation = None
        return self.generic_visit(node)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        return ast.copy_location(ast.Assign([node.target], node.value or ast.Constant(None)), node)


@cache
def _definitions() -> dict[str, str]:
    """Return the statement that defines each name, without annotations."""
    found: dict[str, str] = {}
    for node in _Untyped().visit(ast.parse(_IMPORTS + inspect.getsource(recipes))).body:
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            head = f"from {node.module} " if isinstance(node, ast.ImportFrom) else ""
            found |= {each.asname or each.name: f"{head}import {ast.unparse(each)}" for each in node.names}
        elif isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            found[node.name] = ast.unparse(node)
    return found
