"""Loads a model, runs each check on it, and prints the results as they come."""

import textwrap
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pkgutil import resolve_name
from typing import Any

import click
from langchain_core.exceptions import ModelError

from langchain_localllm._engines.registry import ENGINES, engine_for
from langchain_localllm._engines.spec import require_engine
from langchain_localllm._hub.sources import locate
from langchain_localllm._langchain.base import session_of
from langchain_localllm._langchain.loader import load_chat_model
from langchain_localllm._runtime.request import Engine
from langchain_localllm._runtime.scheduling.scheduler import Scheduler
from langchain_localllm._session.language_models import ChatSession
from langchain_localllm._session.streams import LeasedModel

from . import memory, replies
from .bug_report import bug_report
from .drafts import measure_drafts
from .logits import LogitChecks
from .passages import tokenize_passages
from .requests import LogprobChecks, measure_speed
from .results import Result, advice_for, attempt, failure_from

_COLOURS = {"ok": "green", "FAILED": "red", "skipped": "yellow"}
_INDENT = " " * 20


def check_model(model: str, options: Mapping[str, Any]) -> bool:
    """Print each check's result and then the bug report. Return whether none failed."""
    results: dict[str, Result] = {}
    facts: list[tuple[str, object]] = []
    try:
        _import_engine(model, options.get("backend"))
        before = memory.measure_usage()
        chat = load_chat_model(model, **options)
    except Exception as error:
        results["load"] = failure_from(error)
        _show("load", results["load"])
    else:
        with chat:
            session = session_of(chat)
            leased = session.lease()
            info = leased.info
            device = memory.describe_device(info.memory, memory.measure_usage().since(before))
            facts += [("Engine", session.engine.title), ("Device", device)]
            facts += [("Context", f"{info.context_length} tokens, {info.max_running} at once")]
            for label, value in facts:
                click.echo(f"{label:{len(_INDENT)}}{value}")
            for name, result in run_checks(session, before):
                results[name] = result
                is_failure = result.status == "FAILED"
                _show(name, result, advice_for(name, session.settings) if is_failure else "")
    failed = [name for name, result in results.items() if result.status == "FAILED"]
    click.echo(f"\nFailed: {', '.join(failed)}." if failed else "\nNo check failed.")
    facts += [(name, f"{result.status}: {result.summary}") for name, result in results.items()]
    click.echo(f"For a bug report, copy this:\n\n{bug_report(model, options, facts)}")
    return not failed


def run_checks(session: ChatSession, before: memory.Usage) -> Iterator[tuple[str, Result]]:
    """Yield each check's name and result. `before` is the memory in use before the load."""
    model = session.lease()
    try:
        logits = model.worker.call(partial(_logit_checks, model))
    except ModelError as error:
        yield "answer", failure_from(error)
        return
    yield "answer", attempt(partial(replies.check_answer, session))
    comparisons = logits or LogprobChecks(model)
    for name in ("batched", "warm", "restored", "drafted"):
        compare = getattr(comparisons, name)
        if name == "drafted" and session.settings.speculate is False:
            yield name, Result("skipped", "speculative decoding is off")
        else:
            yield name, attempt(partial(_on_idle_runner, model, compare) if logits else compare)
    yield "tool call", attempt(partial(replies.check_tool_call, session))
    yield "schema", attempt(partial(replies.check_schema, session))
    yield "speed", attempt(partial(measure_speed, model, speculate=False if logits else None))
    if getattr(session.settings, "draft_model", None):
        if session.settings.speculate is False:
            yield "drafter", Result("skipped", "speculative decoding is off")
        else:
            yield "drafter", attempt(partial(measure_drafts, session))
    if logits:
        yield "memory", memory.check_memory(model.info.memory, memory.measure_usage().since(before))
    else:
        yield "memory", Result("skipped", "the engine plans its own")


def _import_engine(model: str, backend: object) -> None:
    """Import the engine ahead of the load, so that its code is not taken for the model's memory."""
    if engine := ENGINES.get(str(backend)) if backend else engine_for(locate(model)):
        require_engine(engine.name, *engine.modules)
        resolve_name(engine.loader)


def _logit_checks(model: LeasedModel, engine: Engine) -> LogitChecks | None:
    """Return the checks of an engine's `Runner`, or None if it schedules for itself."""
    if not isinstance(engine, Scheduler):
        return None
    return LogitChecks(engine.idle_runner(), tokenize_passages(model.info.vocabulary))


def _on_idle_runner(model: LeasedModel, compare: Callable[[], Result]) -> Result:
    def run(scheduler: Any) -> Result:
        scheduler.idle_runner()
        return compare()

    return model.worker.call(run)


def _show(name: str, result: Result, advice: str = "") -> None:
    status = click.style(f"{result.status:9}", fg=_COLOURS[result.status])
    click.echo(f"{status}{name:11}{result.summary}")
    for text in filter(None, (result.evidence, advice)):
        click.echo(textwrap.indent(text, _INDENT))
