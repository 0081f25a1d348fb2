"""Putting results into the manual."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"


def write_section(page, section, text):
    """Replace what lies between `<!-- section -->` and `<!-- end of section -->`."""
    marked = re.compile(rf"(?<=<!-- {section} -->\n).*(?=<!-- end of {section} -->)", re.DOTALL)
    written, count = marked.subn(lambda _: text + "\n", (DOCS / page).read_text())
    if not count:
        raise SystemExit(f"{page} has no section marked {section!r}")
    (DOCS / page).write_text(written)
