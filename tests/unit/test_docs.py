"""The pages are current. If a generated table is not, run `make docs`."""

import re

import pytest

from tests.support.generated_docs import DOCS, FROM_CODE, code_tables, filled, template_table
from tests.support.templates import needs_templates


@pytest.mark.parametrize("page", FROM_CODE)
def test_tables_from_the_code(page):
    assert filled(page, code_tables()) == (DOCS / page).read_text("utf-8")


def test_links_lead_somewhere():
    targets = [
        page.parent / target
        for page in (*DOCS.parent.glob("*.md"), *DOCS.glob("*.md"))
        for target in re.findall(r"\]\(([\w./-]+)[#)]", page.read_text("utf-8"))
    ]
    assert targets and [target for target in targets if not target.exists()] == []


@needs_templates
def test_template_table():
    # test_real_templates.py runs the hard calls themselves.
    tables = {"templates": template_table(check=lambda template: None)}
    assert filled("formats.md", tables) == (DOCS / "formats.md").read_text("utf-8")
