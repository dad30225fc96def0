"""Writing a remedy as code to paste: its imports, the recipes that it uses, and its own lines."""

import ast
import inspect
from functools import cache

from dlkit.diagnosis import recipes

# What a remedy's own lines may name, besides all that the recipes define and import.
_IMPORTS = """
import random
import dlkit
from functools import lru_cache, partial
from pathlib import Path
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, RandomSampler, default_collate, default_convert, get_worker_info
"""


def pasteable(*lines: str) -> str:
    """Put before some lines the imports and definitions that they need."""
    body, known = "\n".join(filter(None, lines)), _definitions()
    needed: set[str] = set()
    new = _names(body) & known.keys()
    while new:
        needed |= new
        new = {name for each in new for name in _names(known[each])} & known.keys() - needed
    sources = [source for name, source in known.items() if name in needed]
    imports = [source for source in sources if source.startswith(("import ", "from "))]
    members: dict[str, list[str]] = {}
    for line in sorted(imports, key=lambda line: (line.startswith("from"), line)):
        head, _, member = line.rpartition(" ") if line.startswith("from") else (line, "", "")
        members.setdefault(head, []).append(member)
    header = "\n".join(f"{head} {', '.join(names)}".strip() for head, names in members.items())
    return "\n\n".join(filter(None, [header, *(each for each in sources if each not in imports), body]))


def _names(code: str) -> set[str]:
    return {node.id for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Name)}


@cache
def _definitions() -> dict[str, str]:
    """Return the statement that defines each name, without annotations."""
    tree = ast.parse(_IMPORTS + inspect.getsource(recipes))
    for part in ast.walk(tree):
        if isinstance(part, ast.FunctionDef):
            part.returns = None
        elif isinstance(part, ast.arg):
            part.annotation = None
    found: dict[str, str] = {}
    for node in tree.body:
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            head = f"from {node.module} " if isinstance(node, ast.ImportFrom) else ""
            found |= {each.asname or each.name: f"{head}import {ast.unparse(each)}" for each in node.names}
        elif isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            found[node.name] = ast.unparse(node)
        elif isinstance(node, ast.AnnAssign) and node.value:
            found[ast.unparse(node.target)] = f"{ast.unparse(node.target)} = {ast.unparse(node.value)}"
    return found
