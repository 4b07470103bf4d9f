"""Writes docs/configuration.md from the types of the configuration, and its recipes."""

import ast
import inspect
import itertools
from dataclasses import fields
from pathlib import Path

import tomli_w

from fnrobust import config
from fnrobust.config._conditions import CONDITIONS
from fnrobust.config._values import options, wording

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

- An option that would have no effect is refused. If a later layer makes it idle, it is dropped.
- A recipe follows overrides. The class count and image size come from the data, times are
  fractions of the run, and attack steps are multiples of the radius. A recipe gives up its radius
  when `--norm` changes, its attack's steps and options when `--attack` does, and its optimiser's
  `options` when that changes.
- Where an option takes `FILE.py:FACTORY`, it takes `package.module:FACTORY` too. You can set one
  entry of a table, as in `--set objective.options.temperature=4`.
- A run's `config.toml` has every option that acts, with each `auto` settled. One that lacks
  `data.stratified` and `data.crop_mode` means false and center.
- `--resume` takes the settings from there. [Training](training.md#stopping-and-resuming) says which
  of them may change.
- Files are UTF-8, of at most 1 MiB. Relative paths start at the working directory.
"""


def docstrings(kind: type) -> dict[str, str]:
    found = {}
    for owner in reversed(kind.__mro__[:-1]):
        body = ast.parse(inspect.getsource(owner)).body[0].body
        for first, second in itertools.pairwise(body):
            if isinstance(first, ast.AnnAssign) and isinstance(second, ast.Expr):
                found[first.target.id] = " ".join(second.value.value.split())
    return found


def page() -> str:
    lines = [
        INTRODUCTION,
        "## Recipes\n",
        "`fnrobust recipes NAME` prints one, with any published figure.\n",
    ]
    lines += ["| Name | What it is |", "|---|---|"]
    lines += [
        f"| `{name}` | {text.splitlines()[0][2:]} |" for name, text in config.recipes().items()
    ]
    for section in fields(config.Config):
        kind = type(section.default)
        lines += [f"\n## `[{section.name}]`\n", inspect.getdoc(kind).partition("\n")[0] + "\n"]
        lines += ["| Option | Type | Default | Meaning |", "|---|---|---|---|"]
        for name, meaning in docstrings(kind).items():
            option = options()[key := f"{section.name}.{name}"]
            value = "none" if option.default is None else option.default
            default = " ".join(tomli_w.dumps({"x": [value]}).split())[6:-3].replace(", ]", " ]")
            needs = " and ".join(c.wording for each, c in CONDITIONS if each == key)
            meaning += f" Acts when {needs}." if needs else ""
            lines.append(f"| `{name}` | {wording(option.kind)} | `{default}` | {meaning} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("configuration.md").write_text(page(), encoding="utf-8")
