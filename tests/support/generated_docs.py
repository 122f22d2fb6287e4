"""Writes the tables in docs/ that come from the code: make docs"""

import ast
import inspect
import re
import textwrap
from itertools import pairwise
from pathlib import Path

from langchain_localllm import ChatHuggingFace, ChatLlamaCpp
from langchain_localllm._models.base import LocalModel
from langchain_localllm._models.chat import LocalChatModel
from langchain_localllm._models.options import ChatOptions, GenerationOptions, TextOptions
from tests.support import templates
from tests.support.calls import check_hard_calls, dialect_of

DOCS = Path(__file__).parents[2] / "docs"


def option_table(*classes):
    """Each field with the string under it in the source."""
    rows = ["| Option | Meaning |", "|---|---|"]
    for cls in classes:
        [definition] = ast.parse(textwrap.dedent(inspect.getsource(cls))).body
        for field, text in pairwise(definition.body):
            if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr):
                rows.append(f"| `{field.target.id}` | {text.value.value} |")
    return "\n".join(rows)


def template_table(check=check_hard_calls):
    rows = [
        "| Template | `tool_format` | Call opens with | Reasoning | Hard calls |",
        "|---" * 5 + "|",
    ]
    for name in templates.NAMES:
        found = templates.chat_format(name)
        call = dialect_of(found).syntax.calls[0]
        try:
            check(templates.source(name))
            verdict = "pass"
        except AssertionError as error:
            verdict = f"fail: {str(error).splitlines()[0]:.80}"
        opening = _code(call.trigger or call.opening) or "the tool's name"
        reasoning = _code((found.reasoning_markers or [""])[0])
        rows.append(f"| {name} | {found.tool_format} | {opening} | {reasoning} | {verdict} |")
    return "\n".join(rows)


def _code(text):
    shown = text.split("\n")[0].replace("|", "\\|")
    return shown and f"`{shown}`"


def option_tables():
    return {
        "generation": option_table(GenerationOptions),
        "text": option_table(TextOptions),
        "chat": option_table(ChatOptions),
        "load": option_table(LocalModel, LocalChatModel),
        "llamacpp": option_table(ChatLlamaCpp.__bases__[0]),
        "transformers": option_table(ChatHuggingFace.__bases__[0]),
    }


def filled(page, tables):
    """The page's text, with each table between its two comments."""
    return re.sub(
        r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)",
        lambda match: f"{match[1]}{tables[match[2]]}\n{match[3]}",
        (DOCS / page).read_text(encoding="utf-8"),
        flags=re.DOTALL,
    )


def main():
    pages = {"options.md": option_tables()}
    if templates.NAMES:
        pages["formats.md"] = {"templates": template_table()}
    for page, tables in pages.items():
        (DOCS / page).write_text(filled(page, tables), encoding="utf-8")


if __name__ == "__main__":
    main()
