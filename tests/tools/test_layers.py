"""tools/check_layers.py, on copies of the tree that each have one breach."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("file", "line", "words"),
    [
        ("kernel/src/memory/buffer.cpp", "", ""),
        ("kernel/src/memory/buffer.cpp", '#include "scheduler/window.hpp"', "against the arrows"),
        ("kernel/src/env/env.cpp", "#include <lockstep/tensor.hpp>", "against the arrows"),
        ("plugins/cpu/device.cpp", "#include <lockstep/env.hpp>", "against the arrows"),
        ("kernel/src/loose.cpp", "", "in no folder"),
        ("sdk/python/lockstep/_data.py", "def f(): import lockstep.torch", "against the arrows"),
        ("sdk/python/lockstep/_errors.py", "from lockstep._data import Feed", "a cycle"),
    ],
)
def test_a_breach_is_named_and_the_tree_has_none(file, line, words, tmp_path):
    for folder in ("kernel", "plugins", "sdk", "tools"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    with (tmp_path / file).open("a") as source:
        print(line, file=source)
    command = [sys.executable, ROOT / "tools/check_layers.py", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == bool(words), result.stderr
    assert words in result.stderr and (not words or file in result.stderr)
