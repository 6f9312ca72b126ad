"""Every command, flag, setting, preset and function of each release is still there, and takes what it took."""

import importlib
import inspect
import json

import pytest
from helpers import ROOT

import dinov2_win
from dinov2_win.config import Config, build_config, find_config, flatten, parse_overrides, read_settings

RELEASES = sorted((ROOT / "tests" / "fixtures" / "releases").iterdir())
pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def recorded(release, topic):
    return json.loads((release / "interface.json").read_text())[topic]


def assert_takes(function, parameters):
    """Later parameters may follow, if they are optional."""
    found = inspect.signature(function).parameters
    assert list(found)[: len(parameters)] == parameters
    assert all(found[name].default is not inspect.Parameter.empty for name in found.keys() - set(parameters))


def test_commands_take_their_flags(release):
    for command, options in recorded(release, "commands").items():
        parser = importlib.import_module(f"dinov2_win.{command}").build_parser()
        actions = {flag: action for action in parser._actions for flag in action.option_strings or [action.dest]}
        for option in options:
            for flag in option["flags"]:
                assert actions[flag].nargs == option["nargs"], (command, flag)
                choices = actions[flag].choices
                assert choices is None or set(option["choices"]) <= set(choices), (command, flag)
        was_required = {flag for option in options if option["required"] for flag in option["flags"]}
        assert {flag for flag, action in actions.items() if action.required} <= was_required, command


def test_settings_keep_their_keys_and_defaults(release):
    """A changed default would change what an old config file means."""
    settings = recorded(release, "settings")
    overrides = [f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in settings.items()]
    assert build_config(parse_overrides(overrides)) == Config()
    assert flatten(Config()).keys() >= settings.keys()


def test_presets_are_found_by_name(release):
    for name in recorded(release, "presets"):
        assert build_config(read_settings(find_config(name))) == build_config(
            read_settings(find_config(f"{name}.yaml"))
        )


def test_functions_and_the_models_methods_take_their_arguments(release):
    for name, parameters in recorded(release, "functions").items():
        assert_takes(getattr(dinov2_win, name), parameters)
    model = dinov2_win.load_backbone(release / "scratch" / "paused")
    for name, parameters in recorded(release, "methods").items():
        assert_takes(getattr(type(model), name), parameters)
    assert list(model.state_dict()) == recorded(release, "state_dict")
