"""The pages of the manual and their code blocks, so that tests run what users paste."""

import re
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
PAGES = ["../README.md", *sorted(str(page.relative_to(DOCS)) for page in DOCS.rglob("*.md"))]


def code_blocks(page, language):
    text = (DOCS / page).read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
