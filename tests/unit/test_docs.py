"""The generated tables are current. If not, run `make docs`."""

from tests.support.generated_docs import DOCS, filled, option_tables, template_table
from tests.support.templates import needs_templates


def test_option_tables():
    assert filled("options.md", option_tables()) == (DOCS / "options.md").read_text("utf-8")


@needs_templates
def test_template_table():
    # test_real_templates.py runs the hard calls themselves.
    tables = {"templates": template_table(check=lambda template: None)}
    assert filled("formats.md", tables) == (DOCS / "formats.md").read_text("utf-8")
