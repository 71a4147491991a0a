"""docs/api.md is made from the docstrings, and covers the whole public surface."""

from pathlib import Path

import sapwood as sw
from scripts import api_reference

PINNED = Path(__file__).parents[1] / "fixtures" / "public_api.txt"


def test_the_page_is_up_to_date():
    assert api_reference.PAGE.read_text(encoding="utf-8") == api_reference.render(), "Run `make docs`."


def test_every_public_name_has_a_docstring():
    assert [f"{entry.module}.{entry.name}" for entry in api_reference.entries() if not entry.text] == []


def test_every_pinned_name_is_on_the_page():
    lines = [line for line in PINNED.read_text().splitlines() if not line.startswith(("key ", "sapwood "))]
    pinned = {line.partition("(")[0].partition("[")[0] for line in lines}
    listed = {f"{entry.module}.{entry.name}".removeprefix("sapwood.") for entry in api_reference.entries()}
    modules = {path.split(".")[1] for path in api_reference.MODULES if "." in path}
    # These two refer the reader to `sapwood.Sampler`, where its methods are.
    assert sw.training.Sampler is sw.sampling.Sampler is sw.Sampler
    methods = [name for name in listed if name.startswith("Sampler.")]
    methods_of_aliases = {f"{module}.{name}" for module in ("training", "sampling") for name in methods}
    assert pinned - listed - modules - methods_of_aliases == set()
