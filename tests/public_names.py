"""A contract for import-linter: a folder uses only what is in a public module's `__all__`."""

import ast
from pathlib import Path

from importlinter import Contract, ContractCheck, fields, output

ROOT = Path(__file__).parent.parent


def exported(module):
    """The `__all__` of a public module, read without importing it; None for anything else."""
    parts = module.split(".")
    for path in (ROOT.joinpath(*parts, "__init__.py"), ROOT.joinpath(*parts).with_suffix(".py")):
        if path.is_file() and not any(part.startswith("_") for part in parts):
            for node in ast.parse(path.read_text("utf-8")).body:
                if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__":
                    return ast.literal_eval(node.value)
    return None


def is_public(dotted):
    """Whether the first name after the public modules in `dotted` is one that they export."""
    module, *rest = dotted.split(".")
    while rest and exported(f"{module}.{rest[0]}") is not None:
        module = f"{module}.{rest.pop(0)}"
    return not rest or rest[0] in exported(module)


def private_uses(source):
    """Each private name of fnrobust that the code imports, or reaches through a module."""
    nodes, bound, used = list(ast.walk(ast.parse(source))), {}, []
    for node in nodes:
        if (
            isinstance(node, ast.ImportFrom) and node.level != 1
        ):  # `..` is fnrobust, once installed.
            base = ".".join(filter(None, ["fnrobust" * bool(node.level), node.module]))
            bound.update({n.asname or n.name: f"{base}.{n.name}" for n in node.names})
            used += [(node.lineno, f"{base}.{n.name}") for n in node.names]
        elif isinstance(node, ast.Import):
            bound.update({n.asname: n.name for n in node.names if n.asname})
            used += [(node.lineno, n.name) for n in node.names]
    for node in nodes:
        if isinstance(node, ast.Attribute):
            first, _, rest = ast.unparse(node).partition(".")
            used += [(node.lineno, f"{bound.get(first, first)}.{rest}")]
    ours = {(line, name) for line, name in used if name.startswith("fnrobust.")}
    return sorted(use for use in ours if not is_public(use[1].partition("(")[0]))


class PublicNames(Contract):
    folder = fields.StringField()

    def check(self, graph, verbose):
        found = [
            f"{path.relative_to(ROOT)}:{line} uses {name}"
            for path in sorted((ROOT / self.folder).rglob("*.py"))
            for line, name in private_uses(path.read_text("utf-8"))
        ]
        return ContractCheck(kept=not found, metadata={"found": found})

    def render_broken_contract(self, check):
        for line in check.metadata["found"]:
            output.print_error(line)
