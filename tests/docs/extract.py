"""extract.py FOLDER: writes each C++ block of the manual there. A whole program is NAME.cpp, and
any other is NAME.inc, for examples_test.cpp to include."""

import re
import sys
from pathlib import Path

import manual


def source_of(block: manual.Block) -> str:
    text = re.sub(r"(\w+)<<<(.*?)>>>", r"SIM_CHEVRONS(\1, \2)", block.text)
    return f'// NOLINTBEGIN\n#line {block.line} "{block.page}"\n{text}// NOLINTEND\n'


def main() -> None:
    folder = Path(sys.argv[1])
    folder.mkdir(exist_ok=True)
    sources = {
        folder / f"{block.name}.{'cpp' if block.is_program else 'inc'}": source_of(block)
        for block in manual.blocks("cpp")
    }
    for stale in set(folder.iterdir()) - set(sources):
        stale.unlink()
    for path, source in sources.items():
        if not path.exists() or path.read_text() != source:  # Or else it would be built again.
            path.write_text(source)


if __name__ == "__main__":
    main()
