"""The API pages of the manual. `make docs` checks that each of their entries exists."""

import re
from pathlib import Path

import lfmmi_plugin

PAGES = Path(__file__).parents[2] / "docs" / "api"


def test_each_public_name_has_one_entry():
    text = "\n".join(page.read_text(encoding="utf-8") for page in PAGES.glob("*.rst"))
    entries = re.findall(r"^\.\. auto\w+:: (\w+)(?:\(\))?$", text, re.MULTILINE)
    assert sorted(entries) == lfmmi_plugin.__all__
