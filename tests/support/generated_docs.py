"""Writes the tables in docs/ that come from the code: make docs"""

import inspect
import json
import re
from pathlib import Path

import langchain_localllm as local
from langchain_localllm import RepetitionLimits
from langchain_localllm._engines.ctransformers.spec import (
    CTransformersEmbeddingOptions,
    CTransformersOptions,
    GgmlOptions,
)
from langchain_localllm._engines.llama_cpp.spec import (
    GgufOptions,
    LlamaCppEmbeddingOptions,
    LlamaCppEncoderOptions,
    LlamaCppOptions,
)
from langchain_localllm._engines.mlx.spec import MlxOptions
from langchain_localllm._engines.registry import ENGINES
from langchain_localllm._engines.spec import ContextOptions, DiskCacheOptions, LoadOptions
from langchain_localllm._engines.transformers.spec import (
    EncoderOptions,
    SentenceTransformersOptions,
    TransformersOptions,
)
from langchain_localllm._engines.vllm.spec import AphroditeOptions, ServingOptions, VllmOptions
from langchain_localllm._langchain.language_model import LocalLanguageModel
from langchain_localllm._migration.rules import Refused, Renamed
from langchain_localllm._migration.servers import SERVERS
from langchain_localllm._session.encoders import EmbeddingSettings, EncoderSettings
from langchain_localllm._session.language_models import ChatSettings
from langchain_localllm._session.options import ChatOptions, GenerationOptions, TextOptions
from tests.support import templates
from tests.support.calls import check_hard_calls, format_of

DOCS = Path(__file__).parents[2] / "docs"
FROM_CODE = ("options.md", "loading.md", "embeddings.md", "migration.md", "models.md", "mlx.md")
_MIGRATED = (
    *(local.LlamaCpp, local.ChatLlamaCpp, local.LlamaCppEmbeddings),
    *(local.HuggingFacePipeline, local.ChatHuggingFace),
    *(local.HuggingFaceEmbeddings, local.VLLM, local.Aphrodite, local.CTransformers),
    *(local.MLXPipeline, local.ChatMLX),
)


def option_table(*classes):
    """The fields that these classes declare themselves."""
    rows = [
        f"| `{name}` | {field.description} |"
        for cls in classes
        for name, field in cls.model_fields.items()
        if name in inspect.get_annotations(cls)
    ]
    return "\n".join(["| Option | Meaning |", "|---|---|", *rows])


def engine_table():
    """Options that the same engines lack share a row."""
    groups = {}
    for name in {name for spec in ENGINES.values() for name in spec.honours}:
        lacking = tuple(spec.name for spec in ENGINES.values() if name not in spec.honours)
        groups.setdefault(lacking, []).append(f"`{name}`")
    titles = " | ".join(spec.title for spec in ENGINES.values())
    rows = [f"| Option | {titles} |", "|---" * (1 + len(ENGINES)) + "|"]
    for lacking, names in [*sorted(groups.items()), ((), ["Every other"])]:
        cells = ("no" if engine in lacking else "yes" for engine in ENGINES)
        rows.append(f"| {', '.join(sorted(names))} | {' | '.join(cells)} |")
    return "\n".join(rows)


def old_arguments(kind):
    """Each old argument whose rule is of this kind, with that rule and its classes."""
    found = {}
    for cls in _MIGRATED:
        for name, rule in cls._aliases.rules.items():
            is_of_a_server = rule is SERVERS.get(name) or name in ("num_gpu", "num_thread")
            if isinstance(rule, kind) and not is_of_a_server:
                found.setdefault((name, rule), []).append(f"`{cls.__name__}`")
    return sorted(found.items(), key=lambda item: item[0][0])


def renamed_table():
    by_option = {}
    for (old, rule), _ in old_arguments(Renamed):
        if old != rule.name:
            by_option.setdefault(rule.name, []).append(f"`{old}`")
    rows = (f"| {', '.join(old)} | `{name}` |" for name, old in sorted(by_option.items()))
    return "\n".join(["| Old name | Name here |", "|---|---|", *rows])


def refused_table():
    rows = ["| Argument | On | Accepted as | Otherwise |", "|---" * 4 + "|"]
    for (name, rule), classes in old_arguments(Refused):
        where = "all" if len(classes) == len(_MIGRATED) else ", ".join(classes)
        harmless = [f"`{value!r}`" for value in rule.allowed if str(value) not in rule.advice]
        rows.append(f"| `{name}` | {where} | {', '.join(harmless)} | {rule.advice} |")
    return "\n".join(rows)


def servers_table():
    """Arguments with the same rule share a row."""
    rows = {}
    for name, rule in SERVERS.items():
        if isinstance(rule, Renamed | Refused):
            here = f"Works, as `{rule.name}`" if isinstance(rule, Renamed) else rule.advice
            rows.setdefault(here, []).append(f"`{name}`")
    lines = (f"| {', '.join(names)} | {here} |" for here, names in rows.items())
    return "\n".join(["| Argument | Here |", "|---|---|", *lines])


def template_table(check=check_hard_calls):
    rows = [
        "| Template | `tool_format` | Call opens with | Reasoning | Hard calls |",
        "|---" * 5 + "|",
    ]
    for name in templates.NAMES:
        found = templates.chat_format(name)
        call = format_of(found).syntax.calls[0]
        try:
            check(templates.source(name))
            verdict = "pass"
        except AssertionError as error:
            verdict = f"fail: {str(error).splitlines()[0]:.80}"
        opening = _code(call.trigger or call.opening) or "the tool's name"
        reasoning = _code((found.reasoning_markers or [""])[0])
        rows.append(f"| {name} | {found.tool_format} | {opening} | {reasoning} | {verdict} |")
    return "\n".join(rows)


def architecture_table():
    """From the last sweep, which `make test-slow` repeats."""
    results = json.loads(Path(__file__).with_name("transformers_sweep.json").read_bytes())
    meanings = {
        "batched": "Batched by us",
        "stepped": "Stepped by us, one request to a pass",
        "generate": "Run by `generate()`",
        "refused": "Refused",
        "not built": "Not checked: the sweep could not build and run a small one",
    }
    rows = ["| How it runs | Count | `model_type` |", "|---|---|---|"]
    for outcome in sorted(set(results.values()), key=list(meanings).index):
        names = [name for name, own in results.items() if own == outcome]
        rows.append(f"| {meanings[outcome]} | {len(names)} | {', '.join(names)} |")
    return "\n".join(rows)


def _code(text):
    shown = text.split("\n")[0].replace("|", "\\|")
    return shown and f"`{shown}`"


def code_tables():
    return {
        "generation": option_table(GenerationOptions),
        "text": option_table(TextOptions),
        "chat": option_table(ChatOptions),
        "engines": engine_table(),
        "repetition": option_table(RepetitionLimits),
        "load": option_table(LoadOptions, ContextOptions, LocalLanguageModel, ChatSettings),
        "disk": option_table(DiskCacheOptions),
        "architectures": architecture_table(),
        "llamacpp": option_table(GgufOptions, LlamaCppOptions),
        "transformers": option_table(TransformersOptions),
        "vllm": option_table(ServingOptions, VllmOptions, AphroditeOptions),
        "ctransformers": option_table(GgmlOptions, CTransformersOptions, local.CTransformers),
        "mlx": option_table(MlxOptions),
        "embeddings": option_table(EmbeddingSettings, EncoderSettings),
        "gguf_embeddings": option_table(LlamaCppEncoderOptions, LlamaCppEmbeddingOptions),
        "sentence_embeddings": option_table(
            SentenceTransformersOptions, EncoderOptions, local.HuggingFaceEmbeddings._settings_class
        ),
        "ggml_embeddings": option_table(CTransformersEmbeddingOptions),
        "renamed": renamed_table(),
        "refused": refused_table(),
        "servers": servers_table(),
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
    pages = dict.fromkeys(FROM_CODE, code_tables())
    if templates.NAMES:
        pages["formats.md"] = {"templates": template_table()}
    for page, tables in pages.items():
        (DOCS / page).write_text(filled(page, tables), encoding="utf-8")


if __name__ == "__main__":
    main()
