"""Writes docs/reference.md from the signatures and docstrings of the public names.

It reads the source and imports nothing, so the page is the same with any version of a dependency.
"""

import ast
import re
import textwrap
from contextlib import suppress
from functools import cache
from itertools import pairwise
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
INTRODUCTION = """# Reference

<!-- Written by docs/generate_reference.py. Edit that, or the docstrings in the source. -->

This page lists every public name of the library. A name that is not here is private, and may
change. [Extending](extending.md) and [the core](core.md) show how the parts fit together, and
[Configuration](configuration.md) lists the options of the command line.
"""
PUBLIC = (
    *("attacks", "bounds", "compat", "config", "data", "evaluation", "goals", "models", "optim"),
    *("parallel", "random", "report", "runs", "training", "tree"),
)
"""The modules whose `__all__` users may rely on. The others serve the library itself."""
SECTIONS = {"Args:": "Arguments", "Attributes:": "Attributes", "Raises:": "Raises"}
DEFINITIONS = ast.FunctionDef | ast.ClassDef


@cache
def parsed(path):
    return ast.parse(path.read_text("utf-8"))


def public_modules():
    """The source file of each public module, by name."""
    package = ROOT / "fnrobust"
    modules = {"fnrobust": package / "__init__.py"}
    for name in PUBLIC:
        is_package = (package / name).is_dir()
        file = package / name / "__init__.py" if is_package else package / f"{name}.py"
        modules[f"fnrobust.{name}"] = file
    return modules


def exports(path):
    """The names in a module's `__all__`."""
    lists = [node.value for node in parsed(path).body if target(node) == "__all__"]
    names = ast.literal_eval(lists[0]) if lists else []
    return sorted((name for name in names if not name.startswith("_")), key=str.lower)


def target(node):
    """The name that a statement defines."""
    if isinstance(node, ast.Assign | ast.AnnAssign):
        return ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target)
    return node.name if isinstance(node, DEFINITIONS) else None


def documented(body):
    """Each name that a body defines, with its statement and its docstring. The last one counts."""
    found = {}
    for node, following in pairwise([*body, None]):
        if isinstance(node, DEFINITIONS):
            if not any(ast.unparse(each).endswith(".setter") for each in node.decorator_list):
                found[node.name] = node, ast.get_docstring(node)
        elif name := target(node):
            text = ast.Module([following], []) if following else ast.Module([], [])
            found[name] = node, ast.get_docstring(text)
    return found


def definition(path, name):
    """The statement that defines a name, and its docstring, wherever it is imported from."""
    path, name = home(path, name)
    return documented(parsed(path).body)[name]


def home(path, name):
    """The file that defines a name, and what it is called there."""
    if name in documented(parsed(path).body):
        return path, name
    for node in ast.walk(parsed(path)):
        for alias in node.names if isinstance(node, ast.ImportFrom) and node.level else ():
            if (alias.asname or alias.name) == name:
                source = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
                file = source / "__init__.py" if source.is_dir() else source.with_suffix(".py")
                return home(file, alias.name)
    raise LookupError(f"{path} neither defines nor imports {name}.")


def undocumented():
    """The public names that have no docstring."""
    return [
        f"{module}.{name}"
        for module, path in public_modules().items()
        for name in exports(path)
        if not definition(path, name)[1]
    ]


def parameter(name, annotation=None, default=None):
    """Its spaces are NULs for now, so that no line breaks inside it."""
    text = f"{name}: {type_of(annotation)}" if annotation else name
    if default is not None:
        shown = ast.unparse(default)
        text += " = " + ("..." if re.match(r"_|field\(|lambda\b", shown) else shown)
    return text.replace(" ", "\0")


def type_of(annotation):
    return ast.unparse(annotation).strip("'")  # A name that is not yet defined is in quotes.


def signature(name, function):
    given = function.args
    plain = [*given.posonlyargs, *given.args]
    defaults = [None] * (len(plain) - len(given.defaults)) + given.defaults
    parts = [parameter(a.arg, a.annotation, d) for a, d in zip(plain, defaults, strict=True)]
    if given.posonlyargs:
        parts.insert(len(given.posonlyargs), "/")
    if given.vararg:
        parts.append(parameter(f"*{given.vararg.arg}", given.vararg.annotation))
    elif given.kwonlyargs:
        parts.append("*")
    keywords = zip(given.kwonlyargs, given.kw_defaults, strict=True)
    parts += [parameter(a.arg, a.annotation, d) for a, d in keywords]
    if given.kwarg:
        parts.append(parameter(f"**{given.kwarg.arg}", given.kwarg.annotation))
    returns = type_of(function.returns) if function.returns else "None"
    ending = "" if returns == "None" else " " + f"-> {returns}".replace(" ", "\0")
    return f"{name}({', '.join(p for p in parts if p not in ('self', 'cls'))}){ending}"


def heading_code(path, name, node):
    """How a function or a class is called, or what an alias stands for."""
    if isinstance(node, ast.FunctionDef):
        return signature(name, node)
    if isinstance(node, ast.AnnAssign) and ast.unparse(node.annotation) != "TypeAlias":
        return f"{name}: {ast.unparse(node.annotation)}"
    if not isinstance(node, ast.ClassDef):
        return name if name.isupper() else f"{name} = {ast.unparse(node.value)}"
    members = {k: each for k, (each, _) in documented(node.body).items()}
    if "__init__" in members:
        return "class " + signature(name, members["__init__"])
    is_record = node.decorator_list or "NamedTuple" in map(ast.unparse, node.bases)
    if is_record and (found := fields(path, name).values()):
        listed = [text for text, is_keyword in found if not is_keyword]
        if keywords := [text for text, is_keyword in found if is_keyword]:
            listed += ["*", *keywords]
        return f"class {name}({', '.join(listed)})"
    bases = [base for base in map(ast.unparse, node.bases) if not base.startswith("_")]
    return f"class {name}" + (f"({', '.join(bases)})" if bases else "")


def fields(path, name):
    """Each parameter of a dataclass or a named tuple, with whether it is only a keyword."""
    path, name = home(path, name)
    node, _ = definition(path, name)
    found = {}
    for base in map(ast.unparse, node.bases):
        with suppress(LookupError):  # The base is not ours.
            if getattr(definition(path, base)[0], "decorator_list", None):
                found |= fields(path, base)
    by_keyword = any("kw_only=True" in ast.unparse(each) for each in node.decorator_list)
    for field, (each, _) in documented(node.body).items():
        kind = ast.unparse(each.annotation) if isinstance(each, ast.AnnAssign) else "ClassVar"
        by_keyword |= kind == "KW_ONLY"
        if field.startswith("_") or "ClassVar" in kind:
            continue
        default, options = each.value, {}
        if default is not None and ast.unparse(default).startswith("field("):
            options = {k.arg: k.value for k in default.keywords}
            default = options.get("default", default if "default_factory" in options else None)
        if "init" not in options:
            is_keyword = by_keyword or "kw_only" in options
            found[field] = parameter(field, each.annotation, default), is_keyword
    return found


def members(node):
    """A line for each public method and property, and for each field with its own docstring."""
    for name, (each, text) in documented(node.body).items():
        if name.startswith("_") and name != "__call__":
            continue
        if isinstance(each, ast.FunctionDef):
            is_property = any("property" in ast.unparse(d) for d in each.decorator_list)
            name = name if is_property else signature(name, each)
        elif not text:
            continue
        first, _, rest = markdown(text or "").partition("\n")
        yield f"- `{name}`{': ' * bool(first)}{first}\n{textwrap.indent(rest, '  ')}".rstrip()


def markdown(docstring):
    """A docstring with sections such as `Args:` turned into lists."""
    lines, listing = [], False
    for line in docstring.splitlines():
        if line in SECTIONS:
            lines += [f"{SECTIONS[line]}:", ""]
            listing = True
        elif lines and lines[-1] == "Returns:":
            lines[-1] += f" {line.strip()}"
        elif listing and (item := re.match(r" {4}(\*{0,2}\w[\w., ]*): (.*)", line)):
            lines.append(f"- `{item[1]}`: {item[2]}")
        elif listing and line.startswith(" "):
            lines.append(f"  {line.strip()}")
        else:
            lines.append(line)
            listing = listing and not line
    return "\n".join(lines)


def entry(module, path, name):
    node, text = definition(path, name)
    whole = {"break_on_hyphens": False, "break_long_words": False}
    code = textwrap.fill(heading_code(path, name, node), 100, subsequent_indent="    ", **whole)
    parts = [f"### {module.removeprefix('fnrobust.')}.{name}", f"```py\n{code}\n```"]
    listed = "\n".join(members(node)) if isinstance(node, ast.ClassDef) else ""
    parts += [markdown(text or ""), listed and f"Members:\n\n{listed}"]
    return "\n\n".join(filter(None, parts)).replace("\0", " ")


def page():
    modules = public_modules()
    rows = [
        f"| [{name}](#{name.replace('.', '')}) | {summary(path)} |"
        for name, path in modules.items()
    ]
    parts = [INTRODUCTION + "\n| Module | Contents |\n|---|---|\n" + "\n".join(rows)]
    for module, path in modules.items():
        parts += [f"## {module}", markdown(ast.get_docstring(parsed(path)))]
        parts += [entry(module, path, name) for name in exports(path)]
    return "\n\n".join(parts) + "\n"


def summary(path):
    return ast.get_docstring(parsed(path)).partition("\n\n")[0].replace("\n", " ")


if __name__ == "__main__":
    (ROOT / "docs" / "reference.md").write_text(page(), encoding="utf-8")
    for name in undocumented():
        print(f"{name} has no docstring.")
