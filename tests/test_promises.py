"""The public names, signatures, flags and options. Run this file to pin what is new.

Each release's are in its folder of fixtures, and those added since are in api.txt. Running this
file only ever adds lines, and refuses to while an earlier line no longer holds.
"""

import dataclasses
import importlib
import inspect
import pkgutil
import re
import sys
from pathlib import Path

import pytest
import typer

import fnrobust
from fnrobust import config, data
from fnrobust.cli import app
from fnrobust.config._values import options

HERE = Path(__file__).parent
ADDED = HERE / "api.txt"
ARGUMENT = re.compile(r"(?P<owner>[\w.]+)\((?P<place>\w+): (?P<name>\w+)(?P<default>.*)\)")


def described(name, thing):
    """A line for the name, and one for each argument, field and method."""
    yield name
    if inspect.isclass(thing):
        ours = [base for base in reversed(thing.__mro__) if base.__module__.startswith("fnrobust")]
        for member, value in {k: v for base in ours for k, v in vars(base).items()}.items():
            value = getattr(value, "__func__", value)
            if member[0] != "_" and (inspect.isfunction(value) or isinstance(value, property)):
                yield from described(f"{name}.{member}", value)
    built = inspect.isclass(thing) and (
        dataclasses.is_dataclass(thing)
        or hasattr(thing, "_fields")
        or thing is data.Loader
        or thing.__module__.startswith("fnrobust.compat")
    )
    if inspect.isfunction(thing) or built:
        for i, each in enumerate(inspect.signature(thing).parameters.values()):
            if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
                yield f"{name}({i}: {each.name} = …)"
                continue
            place = "keyword" if each.kind == each.KEYWORD_ONLY else i
            plain = isinstance(each.default, (int, float, str, tuple, type(None)))
            default = (
                "" if each.default is each.empty else f" = {each.default!r}" if plain else " = …"
            )
            yield f"{name}({place}: {each.name}{default})"


def surface():
    public = [m.name for m in pkgutil.iter_modules(fnrobust.__path__) if m.name[0] != "_"]
    for package in ["fnrobust", *[f"fnrobust.{name}" for name in public if name != "cli"]]:
        module = importlib.import_module(package)
        for name in module.__all__:
            yield from described(f"{package}.{name}", getattr(module, name))
    for name, command in typer.main.get_command(app).commands.items():
        yield from (
            f"fnrobust {name} {flag}" for p in command.params for flag in p.opts + p.secondary_opts
        )
    yield from (f"option {key} = {option.default!r}" for key, option in options().items())
    yield from (f"recipe {name}" for name in config.recipes())


def implied(lines):
    """The lines, with the narrower ones that they still allow."""
    yield from lines
    for found in filter(None, map(ARGUMENT.fullmatch, lines)):
        for place in (found["place"], "keyword"):
            for default in (found["default"], ""):
                yield f"{found['owner']}({place}: {found['name']}{default})"


def broken(pinned, now):
    """The promises that are gone, and the new arguments that an old call would lack."""
    holding = set(implied(now))
    optional = {
        (found["owner"], found["name"])
        for found in filter(None, map(ARGUMENT.fullmatch, now))
        if found["default"]
    }
    known = {f.group("owner", "name") for f in filter(None, map(ARGUMENT.fullmatch, pinned))}
    owners = {owner for owner, _ in known}
    required = {
        found[0]
        for found in filter(None, map(ARGUMENT.fullmatch, now))
        if found["owner"] in owners and found.group("owner", "name") not in known | optional
    }
    return sorted((pinned - holding) | required)


def lines_of(path):
    return {line for line in path.read_text("utf-8").splitlines() if line and line[0] != "#"}


def pinned():
    excused = {line.partition("  # ")[0] for line in lines_of(HERE / "api-changes.txt")}
    released = set().union(*map(lines_of, HERE.glob("fixtures/v*/api.txt")))
    return (released | lines_of(ADDED)) - excused


def refresh(record, before, now):
    """Add what is new to the record, unless a promise is broken."""
    if lost := broken(before, now):
        sys.exit("Nothing was pinned, since these must keep working:\n" + "\n".join(lost))
    record.write_text("".join(f"{x}\n" for x in sorted(lines_of(record) | (now - before))), "utf-8")


def test_the_public_surface_is_the_pinned_one():
    before, now = pinned(), set(surface())
    assert not broken(before, now), "These were promised, and must keep working."
    assert not now - before, "These are new. If they are to be kept for good, pin them."


def test_every_excused_change_gives_its_reason():
    assert all(line.partition("  # ")[2] for line in lines_of(HERE / "api-changes.txt"))


def released(x, y=1, *, z=2): ...


@pytest.mark.parametrize(
    "changed",
    [
        None,
        lambda x, y=1: ...,
        lambda y, x=1, *, z=2: ...,
        lambda x, y=5, *, z=2: ...,
        lambda x, y, *, z=2: ...,
        lambda x, *, y=1, z=2: ...,
        lambda x, y=1, *, z=2, needed: ...,
    ],
)
def test_refreshing_cannot_erase_a_removed_name_or_a_changed_signature(changed, tmp_path):
    before, record = set(described("f", released)), tmp_path / "api.txt"
    record.write_text(text := "\n".join(before))
    with pytest.raises(SystemExit, match="must keep working"):
        refresh(record, before, set(described("f", changed)) if changed else set())
    assert record.read_text() == text


def test_refreshing_adds_what_old_calls_do_not_notice(tmp_path):
    before, record = set(described("f", released)), tmp_path / "api.txt"
    record.write_text("\n".join(before))
    refresh(record, before, set(described("f", lambda x=0, y=1, z=2, *, more=None: ...)))
    assert lines_of(record) > before | {"f(keyword: more = None)"}


if __name__ == "__main__":
    refresh(ADDED, pinned(), set(surface()))
