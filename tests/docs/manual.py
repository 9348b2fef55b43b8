"""Reads the code blocks, headings and links of README.md and docs/."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^ *```(\S*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


@dataclass(frozen=True)
class Block:
    page: Path
    line: int
    language: str
    name: str  # PAGE.ANCHOR, and then .2, .3 for the later ones of its section and language.
    text: str

    @property
    def is_program(self) -> bool:
        return "int main(" in self.text


def anchors(text: str) -> list[str]:
    """Of the headings, as GitHub makes them."""
    headings = re.findall(r"^#+ (.*)$", FENCE.sub("", text), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def links(page: Path) -> list[str]:
    """Those within the repository."""
    prose = re.sub(r"`[^`\n]*`", "", FENCE.sub("", page.read_text()))
    return [target for target in re.findall(r"\]\(([^)]+)\)", prose) if "://" not in target]


def blocks(language: str | None = None) -> list[Block]:
    found = []
    seen: Counter[tuple[str, str]] = Counter()
    for page in PAGES:
        text = page.read_text()
        for match in FENCE.finditer(text):
            before = text[: match.start()]
            name = f"{page.stem}.{anchors(before)[-1]}"
            seen[name, match[1]] += 1
            if (count := seen[name, match[1]]) > 1:
                name += f".{count}"
            found.append(Block(page, before.count("\n") + 2, match[1], name, match[2]))
    return [block for block in found if language in (None, block.language)]
