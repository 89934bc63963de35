"""The extension examples in CONTRIBUTING.md."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "CONTRIBUTING.md"


def read_example(heading):
    """Return the Python block of the section `heading`."""
    section = PAGE.read_text(encoding="utf-8").partition(f"### {heading}\n")[2]
    return re.search(r"```python\n(.*?)```", section, re.DOTALL)[1]
