"""Results in the manual, each between a `<!-- section -->` and an `<!-- end of section -->`."""

import os
import re
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"


def _find(page, section):
    marked = rf"(?<=<!-- {section} -->\n).*(?=<!-- end of {section} -->)"
    if found := re.search(marked, (DOCS / page).read_text(), re.DOTALL):
        return found
    raise SystemExit(f"{page} has no section marked {section!r}")


def read_section(page, section):
    return _find(page, section)[0]


def write_section(page, section, text):
    found = _find(page, section)
    (DOCS / page).write_text(found.string[: found.start()] + text + "\n" + found.string[found.end() :])


def publish(section, text, is_rehearsal):
    """Put an accelerator's results in docs/devices.md, and a copy in $OUT, which is out/ by default."""
    folder = Path(os.environ.get("OUT") or DOCS.parent / "out")
    folder.mkdir(parents=True, exist_ok=True)
    (copy := folder / f"{section.replace(' ', '-')}.md").write_text(text + "\n")
    if not is_rehearsal:
        write_section("devices.md", section, text)
    print(f"Wrote {copy}" + " and docs/devices.md" * (not is_rehearsal))
