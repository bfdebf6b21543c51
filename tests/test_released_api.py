"""A program that was written for a release still finds its names, parameters and options."""

import inspect
import pkgutil
import tomllib
from annotationlib import Format
from pathlib import Path

import pytest

from unspeckle import Settings
from unspeckle.cli.app import app

RELEASED = tomllib.loads(Path(__file__).with_name("released_api.toml").read_text("utf-8"))


def get_command_options(command):
    arguments = app[command].assemble_argument_collection()
    return {"--help", *(name for argument in arguments for name in argument.names)}


@pytest.mark.parametrize(("name", "signature"), RELEASED["signatures"].items())
def test_function_accepts_its_released_parameters(name, signature):
    positional_names, _, keyword_names = (part.split() for part in signature.partition("*"))
    function = pkgutil.resolve_name(f"unspeckle.{name}")
    current = inspect.signature(function, annotation_format=Format.STRING)
    assert list(current.parameters)[: len(positional_names)] == positional_names
    current.bind(*positional_names, **dict.fromkeys(keyword_names))


@pytest.mark.parametrize(("name", "attributes"), RELEASED["attributes"].items())
def test_class_has_its_released_attributes(name, attributes):
    cls = pkgutil.resolve_name(f"unspeckle.{name}")
    assert set(attributes.split()) <= {
        *dir(cls),
        *inspect.get_annotations(cls, format=Format.STRING),
    }


def test_settings_has_its_released_keys():
    assert set(RELEASED["settings"].split()) <= set(Settings.model_fields)


@pytest.mark.parametrize(("command", "options"), RELEASED["commands"].items())
def test_command_has_its_released_options(command, options):
    assert set(options.split()) <= get_command_options(command)
