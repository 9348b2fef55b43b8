"""The manual's Python examples, each of which is a whole program."""

import re

import pytest
from conftest import SOURCE


def examples(with_torch):
    for page in [SOURCE / "README.md", *sorted(SOURCE.glob("docs/*.md"))]:
        blocks = re.findall(r"^```python\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)
        for number, source in enumerate(blocks, 1):
            if ("import torch" in source) == with_torch:
                # One that starts its own processes needs no launcher.
                ranks = None if "__main__" in source else 2
                yield pytest.param(source, ranks, id=f"{page.stem}-{number}")
