"""The examples of docs/sampling.md, on the real model that they name."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "sampling.md"


def test_the_examples_run():
    first, second, *_ = re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)
    names = {}
    exec(first + second, names)
    assert len(names["batch"]) == 4 and names["batch"].has("sampling_mask").all()
    assert [len(request.result()) for request in names["requests"]] == [1, 1]
