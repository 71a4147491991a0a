"""Where `make test-engines` has installed each engine."""

import os
from pathlib import Path

import pytest

_DEFAULT = Path(__file__).parents[2] / ".engines"


def program(engine, name):
    """The path of a program, such as `python`, in an engine's own environment."""
    path = Path(os.environ.get("SAPWOOD_ENGINES", _DEFAULT)).resolve() / engine / "bin" / name
    if not path.exists():
        pytest.fail(f"There is no {path}. Run these tests with `make test-engines`.", pytrace=False)
    return path


def packages(engine):
    """The folder of an engine that is not an environment, but packages to add to the path."""
    path = Path(os.environ.get("SAPWOOD_ENGINES", _DEFAULT)).resolve() / engine
    if not path.exists():
        pytest.fail(f"There is no {path}. Run these tests with `make test-engines`.", pytrace=False)
    return path
