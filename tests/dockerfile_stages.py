"""The stages of deploy/Dockerfile."""

import re
from pathlib import Path

DOCKERFILE = Path(__file__).parent.parent / "deploy" / "Dockerfile"


def stages():
    """Each stage's name, in order, with its instructions as pairs such as ("USER", "1:1")."""
    text = re.sub(r"(?m)^#.*\n", "", DOCKERFILE.read_text()).replace("\\\n", " ")
    return {
        name: re.findall(r"(?m)^([A-Z]+) +(.*)", body)
        for name, body in re.findall(r"(?ms)^FROM \S+ AS (\w+)\n(.*?)(?=^FROM |\Z)", text)
    }
