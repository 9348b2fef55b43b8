"""Holds the includes and imports of a tree to its tools/layers.toml, and refuses cycles of files.

Usage: check_layers.py [ROOT]
"""

import ast
import graphlib
import re
import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path

_CPP = {".c", ".cpp", ".cu", ".cuh", ".h", ".hpp"}
_INCLUDE = re.compile(r'^#\s*include (?:"|<(?=lockstep/))([^">]+)', re.MULTILINE)


class Layers:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._parts = tomllib.loads((root / "tools/layers.toml").read_text())
        found = {file for part in self._parts for file in (root / part).rglob("*")}
        self.files = sorted(
            file.relative_to(root)
            for file in found
            if file.suffix in _CPP | {".py"} and "template" not in file.relative_to(root).parts
        )

    def _part_of(self, file: Path) -> str:
        return str(max((part for part in self._parts if file.is_relative_to(part)), key=len))

    def _height_of(self, file: Path) -> int | None:
        part = self._part_of(file)
        folders: list[str] = self._parts[part]["folders"]
        within = file.relative_to(part)
        named = [each for each in folders if each != "." and within.is_relative_to(each)]
        if named:
            return folders.index(named[0])
        return folders.index(".") if "." in folders and len(within.parts) == 1 else None

    def _reach_of(self, part: str) -> set[str]:
        return {part}.union(*map(self._reach_of, self._parts[part]["uses"]))

    def _included_by(self, file: Path) -> Iterator[Path]:
        for name in _INCLUDE.findall((self._root / file).read_text()):
            found = [each for each in self.files if f"/{each}".endswith(f"/{name}")]
            own = [each for each in found if self._part_of(each) == self._part_of(file)]
            # Several, in other parts, are alternatives that the build chooses from.
            if len(own or found) == 1:
                yield (own or found)[0]

    def _imported_by(self, file: Path) -> Iterator[Path]:
        """Also within functions, and for the type checker alone."""
        top = Path(self._part_of(file)).parent
        for node in ast.walk(ast.parse((self._root / file).read_text())):
            if not isinstance(node, ast.Import | ast.ImportFrom):
                continue
            for alias in node.names:
                words = f"{getattr(node, 'module', '')} {alias.name}".replace(".", " ").split()
                paths = [top.joinpath(*words[:count]) for count in range(len(words), 0, -1)]
                options = [x for p in paths for x in (p.with_suffix(".py"), p / "__init__.py")]
                if "_core" not in words:
                    yield from [each for each in options if each in self.files][:1]

    def breaches(self) -> Iterator[str]:
        graph: dict[Path, set[Path]] = {}
        for file in self.files:
            part, height = self._part_of(file), self._height_of(file)
            if height is None:
                yield f"{file} is in no folder that tools/layers.toml has"
                continue
            used = self._imported_by(file) if file.suffix == ".py" else self._included_by(file)
            graph[file] = set(used) - {file}
            for other in sorted(graph[file]):
                is_above = self._part_of(other) == part and (self._height_of(other) or 0) > height
                if is_above or self._part_of(other) not in self._reach_of(part):
                    yield f"{file} uses {other}, against the arrows of tools/layers.toml"
        try:
            graphlib.TopologicalSorter(graph).prepare()
        except graphlib.CycleError as error:
            yield f"a cycle: {' <- '.join(map(str, error.args[1]))}"


if __name__ == "__main__":
    tree = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parents[1]
    sys.exit("\n".join(Layers(tree).breaches()) or 0)
