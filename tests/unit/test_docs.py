"""The pages are current. If a generated table is not, run `make docs`."""

import re

import pytest

from tests.support.generated_docs import DOCS, FROM_CODE, code_tables, filled, template_table
from tests.support.templates import needs_templates


@pytest.mark.parametrize("page", FROM_CODE)
def test_tables_from_the_code(page):
    assert filled(page, code_tables()) == (DOCS / page).read_text("utf-8")


@pytest.mark.parametrize("page", [DOCS.parent / "README.md", *sorted(DOCS.glob("*.md"))])
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([\w./]+)[#)]", page.read_text("utf-8"))
    assert targets and all((page.parent / target).exists() for target in targets)


@needs_templates
def test_template_table():
    # test_real_templates.py runs the hard calls themselves.
    tables = {"templates": template_table(check=lambda template: None)}
    assert filled("formats.md", tables) == (DOCS / "formats.md").read_text("utf-8")
