"""The code blocks of the manual, so that tests run what users paste."""

import re
from pathlib import Path


def code_blocks(page, language):
    text = (Path(__file__).parent.parent / "docs" / page).read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
