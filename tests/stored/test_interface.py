"""Every command, flag, setting, preset and function of each release is still there, and takes what it took."""

import inspect
import json

import pytest
from helpers import ROOT

import dinov2_win
from dinov2_win.commands import request_class
from dinov2_win.commands.spelling import build_parser
from dinov2_win.config import Config, build_config, find_config, flatten, parse_overrides, read_settings

RELEASES = sorted((ROOT / "tests" / "fixtures" / "releases").iterdir())
pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
MOVED_TO_SCRIPTS = {"index", "loader", "balance"}  # sections of `benchmark`, as CHANGELOG.md says


def recorded(release, topic):
    return json.loads((release / "interface.json").read_text())[topic]


def assert_takes(function, parameters):
    """Check that the function's parameters start with the recorded ones, and that any others are optional."""
    actual = inspect.signature(function).parameters
    assert list(actual)[: len(parameters)] == parameters
    for name in actual.keys() - set(parameters):
        assert actual[name].default is not inspect.Parameter.empty, name


def actions_by_flag(command):
    """Return a command's argparse actions under each of their spellings. A positional one goes by its name."""
    parser = build_parser(request_class(command))
    actions = {}
    for action in parser._actions:
        for flag in action.option_strings or [action.dest]:
            actions[flag] = action
    return actions


def test_commands_take_their_flags(release):
    for command, options in recorded(release, "commands").items():
        actions = actions_by_flag(command)
        was_required = set()
        for option in options:
            for flag in option["flags"]:
                action = actions[flag]
                assert action.nargs == option["nargs"], (command, flag)
                if action.choices is not None:
                    assert set(option["choices"]) - MOVED_TO_SCRIPTS <= set(action.choices), (command, flag)
                if option["required"]:
                    was_required.add(flag)

        is_required = {flag for flag, action in actions.items() if action.required}
        assert is_required <= was_required, command


def as_override(key, value):
    text = value if isinstance(value, str) else json.dumps(value)
    return f"{key}={text}"


def test_settings_keep_their_keys_and_defaults(release):
    """A changed default would change what an old config file means."""
    settings = recorded(release, "settings")
    assert Config().data.max_pixels >= settings.pop("data.max_pixels")  # A limit may rise, to let more files in.
    overrides = [as_override(key, value) for key, value in settings.items()]
    assert build_config(parse_overrides(overrides)) == Config()
    assert flatten(Config()).keys() >= settings.keys()


def test_presets_are_found_by_name(release):
    for name in recorded(release, "presets"):
        by_name = build_config(read_settings(find_config(name)))
        by_file_name = build_config(read_settings(find_config(f"{name}.yaml")))
        assert by_name == by_file_name


def test_functions_and_the_models_methods_take_their_arguments(release):
    for name, parameters in recorded(release, "functions").items():
        assert_takes(getattr(dinov2_win, name), parameters)

    model = dinov2_win.load_backbone(release / "scratch" / "paused")
    for name, parameters in recorded(release, "methods").items():
        assert_takes(getattr(type(model), name), parameters)
    assert list(model.state_dict()) == recorded(release, "state_dict")
