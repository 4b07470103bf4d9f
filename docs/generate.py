"""Writes docs/configuration.md from the classes of the configuration, and its recipes."""

import ast
import inspect
import itertools
import json
from functools import cache
from pathlib import Path

from fnrobust import config
from fnrobust.config.sections.schema import (
    OPTIONS_OF,
    PARTS,
    SECTIONS,
    all_options,
    classes_of,
    has_option,
)
from fnrobust.config.sections.values import describe

INTRODUCTION = """# Configuration

<!-- Written by docs/generate.py. Edit that, or the docstrings in the source. -->

`fnrobust train` and `fnrobust sweep` take their settings from four layers, each overriding the one
before: the defaults below, a recipe, a TOML file, and flags, including `--set section.key=value`.

```toml
recipe = "cifar10-pgd"  # Optional.

[train]
epochs = 30

[threat]
eps = "4/255"  # Any number may be a fraction, in quotes.

[ema]
decay = "none"  # TOML has no null.
```

- In most sections a name chooses a part, and the section then has that part's options.
- An option that would have no effect is refused. If a later layer makes it idle, it is dropped.
- A recipe follows overrides. The class count and image size come from the data, times are
  fractions of the run, and attack steps are multiples of the radius. A recipe gives up its radius
  when `--norm` changes, its attack's steps and options when `--attack` does, and its optimiser's
  `options` when that changes.
- Where an option takes `FILE.py:FACTORY`, it takes `package.module:FACTORY` too. You can set one
  entry of a table, as in `--set objective.options.temperature=4`.
- A run's `config.toml` has every option that acts, with each `auto` settled.
- `--resume` takes the settings from there. [Training](training.md#resume-a-run) says which
  of them may change.
- Files are UTF-8, of at most 1 MiB. Relative paths start at the working directory.
"""


def one_line(text: str) -> str:
    return " ".join(text.split())


@cache
def field_docstrings(cls: type) -> dict[str, str]:
    """The text under each field of a class, or of its bases."""
    found = {}
    for base in reversed(cls.__mro__[:-1]):
        body = ast.parse(inspect.getsource(base)).body[0].body
        for field, text in itertools.pairwise(body):
            if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr):
                found[field.target.id] = one_line(text.value.value)
    return found


def option_row(key: str) -> str:
    section, _, name = key.partition(".")
    owners = [cls for cls in classes_of(section) if key in OPTIONS_OF[cls]]
    sentences = list(dict.fromkeys(field_docstrings(cls)[name] for cls in owners))
    conditions = []
    if len(owners) < len(classes_of(section)):
        conditions.append(has_option(key))
    conditions += [each for each in owners[0].conditions(name) if all_have(owners, name, each)]
    if conditions:
        sentences.append(f"Acts when {', and '.join(each.wording for each in conditions)}.")
    option = all_options()[key]
    default = json.dumps("none" if option.default is None else option.default)
    return f"| `{name}` | {describe(option.kind)} | `{default}` | {' '.join(sentences)} |"


def all_have(classes: list[type], option: str, condition: object) -> bool:
    return all(condition in cls.conditions(option) for cls in classes)


def section_lines(section: str) -> list[str]:
    described = SECTIONS[section]
    if section in PARTS:  # The base class of all its parts describes the section.
        described = config.Config.__annotations__[section]
    lines = [f"\n## `[{section}]`\n", one_line(described.__doc__) + "\n"]
    if section in PARTS:
        lines += [f"| `{described.selector}` | What it is |", "|---|---|"]
        for part in PARTS[section]:
            names = ", ".join(f"`{name}`" for name in part.names())
            lines.append(f"| {names} | {one_line(part.__doc__)} |")
        lines.append("")
    lines += ["| Option | Type | Default | Meaning |", "|---|---|---|---|"]
    return lines + [option_row(key) for key in all_options() if key.startswith(f"{section}.")]


def page() -> str:
    lines = [
        INTRODUCTION,
        "## Recipes\n",
        "`fnrobust recipes NAME` prints one, with any published figure.\n",
        "| Name | What it is |",
        "|---|---|",
    ]
    for name, text in config.recipes().items():
        lines.append(f"| `{name}` | {text.splitlines()[0].removeprefix('# ')} |")
    for section in SECTIONS:
        lines += section_lines(section)
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("configuration.md").write_text(page(), encoding="utf-8")
