"""docs/reference.md lists exactly the names, options and defaults that the code has."""

import argparse
import dataclasses
import inspect
import re
from pathlib import Path

import pytest
import torch

import aioloader
from aioloader import media
from aioloader.cli.main import main
from aioloader.engine.options import CheckedOptions, RunOptions

ROOT = Path(__file__).parent.parent
REQUIRED = inspect.Parameter.empty
_, *PARTS = re.split(r"^#+ `?(.+?)`?$", (ROOT / "docs/reference.md").read_text(encoding="utf-8"), flags=re.MULTILINE)
SECTIONS = dict(zip(PARTS[::2], PARTS[1::2], strict=True))

PUBLIC = {name: getattr(module, name) for module in (aioloader, media) for name in module.__all__}
ERRORS = {name: kind for name, kind in PUBLIC.items() if isinstance(kind, type) and issubclass(kind, Exception)}
CLASSES = {name: kind for name, kind in PUBLIC.items() if isinstance(kind, type) and name not in ERRORS}
FUNCTIONS = {name: value for name, value in PUBLIC.items() if not isinstance(value, type)}
STAGES = {
    f"Pipeline.{name}": method
    for name, method in inspect.getmembers(aioloader.Pipeline, inspect.isfunction)
    if not name.startswith("_")
}
# Users receive a Pipeline and the records, and never call their constructors.
MADE_BY_USERS = {
    name: kind for name, kind in CLASSES.items() if not (dataclasses.is_dataclass(kind) or name == "Pipeline")
}
CALLABLES = FUNCTIONS | STAGES | MADE_BY_USERS


def table(section, heading):
    """The section's table whose first column has that heading: each name in that column, with the rest of its row."""
    found = re.search(rf"^\| {heading} \|.*\n.*\n((?:\|.*\n)+)", SECTIONS[section], re.MULTILINE)
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in found[1].splitlines()]
    assert all(any(row[1:]) for row in rows)
    return {name: row[1:] for row in rows for name in re.findall("`(.+?)`", row[0])}


def bullets(text):
    """The names that begin the items of the first list in `text`. Each item must go on to explain them."""
    found = re.search(r"^- .*?(?=\n\n|\Z)", text, re.MULTILINE | re.DOTALL)[0].replace("\n  ", " ")
    heads = [re.match(r"- ((?:`[^`]+`(?:, )?)+): \S", item)[1] for item in found.splitlines()]
    return [name for head in heads for name in re.findall("`(.+?)`", head)]


def signature(section):
    """The code with which the section begins."""
    return " ".join(re.match(r"\s*`(.+?)`", SECTIONS[section], re.DOTALL)[1].split())


def calls(texts):
    """Those that look like `name(parameter=default)`, with their options."""
    found = [re.fullmatch(r"(\w+)\((.*)\)", text) for text in texts]
    return {call[1]: options_of(eval(f"lambda {call[2]}: None")) for call in found if call}


def listed_functions():
    return calls(bullets(SECTIONS["Functions"]))


def options_of(function):
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    return dict(
        (f"**{each.name}", None) if each.kind is each.VAR_KEYWORD else (each.name, each.default) for each in parameters
    )


@pytest.mark.parametrize("name", CALLABLES)
def test_every_option_is_listed_in_order_with_its_default(name):
    listed = calls([signature(name)])[name.split(".")[-1]] if name in SECTIONS else listed_functions()[name]
    assert list(listed.items()) == list(options_of(CALLABLES[name]).items())


@pytest.mark.parametrize("name", [name for name in CALLABLES if name in SECTIONS])
def test_every_option_is_explained(name):
    options = options_of(CALLABLES[name]).keys() - {"name", "**run"}  # The page explains these two once.
    if name == "DataLoader":
        options -= options_of(torch.utils.data.DataLoader).keys() | {"in_order"}  # torch 2.4 lacks that one.
    assert set(bullets(SECTIONS[name])) == options


def test_the_run_options_are_listed_with_their_defaults():
    usual = CheckedOptions.of({})
    defaults = {
        name: getattr(usual if hasattr(usual, name) else usual.policy, name) for name in RunOptions.__annotations__
    }
    assert eval(f"dict({signature('Run options')})") == defaults
    assert set(bullets(SECTIONS["Run options"])) == defaults.keys()


@pytest.mark.parametrize("name", CLASSES)
def test_every_member_is_listed_with_its_parameters(name):
    kind, listed = CLASSES[name], bullets(SECTIONS[name].partition("Members:")[2])
    members = {*dir(kind), *getattr(kind, "__dataclass_fields__", ())}
    if issubclass(kind, torch.utils.data.DataLoader):
        members -= {*dir(torch.utils.data.DataLoader)}
    members = {member for member in members if not member.startswith("_") and f"{name}.{member}" not in STAGES}
    methods = {member: getattr(kind, member) for member in members if inspect.isfunction(getattr(kind, member, None))}
    assert calls(text for text in listed if text != "len(loader)") == {
        key: options_of(method) for key, method in methods.items()
    }
    attributes = {text for text in listed if text.isidentifier()}
    set_in_init = set(re.findall(r"self\.(\w+)(?::.*)? = ", inspect.getsource(kind)))
    assert members - methods.keys() <= attributes <= members | set_in_init


def test_every_error_is_listed_with_its_base_and_attributes():
    rows = table("Errors", "Error")
    assert rows.keys() == ERRORS.keys()
    for name, (_, bases, attributes) in rows.items():
        kind = ERRORS[name]
        built_in = [base.__name__ for base in kind.__bases__ if base not in (aioloader.LoaderError, Exception)]
        assert re.findall(r"`(\w+)`", bases) == built_in
        assert re.findall(r"`(\w+)`", attributes) == list(vars(kind("message")))


def test_no_name_is_listed_that_does_not_exist():
    headings = re.findall(r"^### `([\w.]+)`$", (ROOT / "docs/reference.md").read_text(encoding="utf-8"), re.MULTILINE)
    assert {*headings, *listed_functions()} == {*CALLABLES, *CLASSES}


def test_every_command_is_listed_with_its_flags_and_their_defaults(monkeypatch):
    def give_up_the_parser(parser, _):
        raise SystemExit(parser)

    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", give_up_the_parser)
    with pytest.raises(SystemExit) as stopped:
        main([])
    *flags, commands = stopped.value.code._actions
    assert all(flag.option_strings[-1] in SECTIONS["Commands"] for flag in flags)

    def usage(action):
        flag = (action.option_strings or [action.dest])[-1]
        if action.required:
            return flag
        plain = isinstance(action.default, bool) or action.default in (None, [])
        default = f"{action.default:g}" if isinstance(action.default, float) else action.default
        return f"[{flag}]" if plain else f"[{flag}={default}]"

    real = {
        f"aioloader {name}": {usage(action) for action in parser._actions if action.dest != "help"}
        for name, parser in commands.choices.items()
    }
    assert {name: set(signature(name).split()[2:]) for name in SECTIONS if name.startswith("aioloader ")} == real
    for name, usages in real.items():
        assert set(bullets(SECTIONS[name])) == {each.strip("[]").partition("=")[0] for each in usages}


def test_every_environment_variable_that_the_package_names_is_listed():
    sources = [path.read_text(encoding="utf-8") for path in (ROOT / "aioloader").rglob("*.py")]
    named = {name for text in sources if "os.environ" in text for name in re.findall(r'"([A-Z][A-Z0-9_]{3,})"', text)}
    ours = {name for text in sources for name in re.findall(r"AIOLOADER_\w+", text)}
    listed = table("Environment variables", "Variable").keys()
    assert named <= listed
    assert ours == {name for name in listed if name.startswith("AIOLOADER_")}
