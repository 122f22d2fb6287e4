"""The commands. Each imports what it needs, so that --help is quick."""

import json
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

import click

from langchain_localllm._version import __version__

Command = TypeVar("Command", bound=Callable[..., Any])


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        from langchain_core.exceptions import ModelError

        try:
            return super().invoke(ctx)
        except (ModelError, ValueError, ImportError) as error:
            raise click.ClickException(str(error)) from error


def _parse_options(_ctx: object, _parameter: object, given: tuple[str, ...]) -> dict[str, Any]:
    if wrong := [text for text in given if "=" not in text]:
        raise click.BadParameter(f"Write {wrong[0]!r} as name=value, such as n_ctx=4096.")
    return {name: _json_or_text(value) for name, value in (text.split("=", 1) for text in given)}


def _json_or_text(value: str) -> Any:
    try:
        return json.loads(value)
    except ValueError:
        return value


def _model_options(command: Command) -> Command:
    argument = click.argument(
        "options", nargs=-1, metavar="[NAME=VALUE]...", callback=_parse_options
    )
    return argument(command)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def main() -> None:
    """Run open models on this machine.

    \b
    A MODEL is one of:
      model.gguf, or a checkpoint's folder
      owner/repo           a checkpoint on Hugging Face
      owner/repo:Q4_K_M    a GGUF file there, by its quantisation

    \b
    To begin:
      localllm info
      localllm chat HuggingFaceTB/SmolLM2-1.7B-Instruct
    """


@main.command()
@click.argument("model", required=False)
@_model_options
def info(model: str | None, options: dict[str, Any]) -> None:
    """Show the engines, the hardware and what fits.

    With a MODEL, load it, and show its memory plan and call syntax too.

    \b
      localllm info model.gguf n_ctx=4096
    """
    from langchain_localllm._langchain.loader import load_chat_model

    from . import report

    report.show(report.machine())
    if model:
        with load_chat_model(model, **options) as chat:
            report.show(report.model(chat))


@main.command()
@click.argument("model")
@click.option("--revision", help="A branch, tag or commit.")
def pull(model: str, revision: str | None) -> None:
    """Download a MODEL into the Hugging Face cache.

    It then loads without a connection. A gated one needs HF_TOKEN.

    \b
      localllm pull owner/repo:Q4_K_M
    """
    from pkgutil import resolve_name

    from langchain_localllm._engines.registry import engine_for
    from langchain_localllm._hub.cache import download_checkpoint
    from langchain_localllm._hub.sources import Source, locate

    if isinstance(location := locate(model), Path):
        raise click.ClickException(f"{location} is on this machine already.")
    own = engine_for(location).download
    found = (resolve_name(own) if own else download_checkpoint)(Source(location, revision))
    click.echo(getattr(found, "path", found))


@main.command("list")
def list_cached() -> None:
    """List the models in the cache, with their sizes."""
    from langchain_localllm._hub.cache import cached_models

    models = sorted(cached_models())
    for name, size in models:
        click.echo(f"{size / 1e9:7.2f} GB  {name}")
    if not models:
        click.echo("No model is cached. `localllm pull MODEL` downloads one.", err=True)


@main.command()
@click.argument("model")
@_model_options
@click.option("--system", help="The system message.")
def chat(model: str, options: dict[str, Any], system: str | None) -> None:
    """Talk to a MODEL in the terminal.

    Any option of the chat classes can follow it.

    \b
      localllm chat model.gguf temperature=0 --system "Be brief."
    """
    from langchain_localllm._langchain.loader import load_chat_model

    from .conversation import converse

    with load_chat_model(model, **options) as loaded:
        converse(loaded, system)


@main.command(context_settings={"show_default": True})
@click.argument("model", required=False)
@_model_options
@click.option("--embeddings", metavar="MODEL", help="The model that answers /v1/embeddings.")
@click.option("--host", default="127.0.0.1", help="Where to listen. 0.0.0.0 lets others in.")
@click.option("--port", default=8000, type=click.IntRange(0, 65535))
@click.option(
    "--api-key", envvar="LOCALLLM_API_KEY", show_envvar=True, help="What clients must send."
)
@click.option("--allow-host", multiple=True, metavar="NAME", help="A name by which clients come.")
@click.option("--max-body-bytes", default=16 << 20, type=click.IntRange(1), help="Of one request.")
def serve(
    model: str | None,
    options: dict[str, Any],
    embeddings: str | None,
    host: str,
    port: int,
    api_key: str | None,
    allow_host: tuple[str, ...],
    max_body_bytes: int,
) -> None:
    """Share a MODEL between processes, through OpenAI's API.

    Requests share batches. Any option of the chat classes can follow the MODEL.

    \b
      localllm serve model.gguf n_ctx=8192 max_queue=256 --port 8000
      ChatOpenAI(base_url="http://localhost:8000/v1", api_key="none", model="any")
    """
    from langchain_localllm._engines.spec import require_engine

    if not (model or embeddings):
        raise click.UsageError("Give a MODEL, or --embeddings MODEL, or both.")
    if api_key == "":
        raise click.UsageError("The API key is empty. Give one, or leave --api-key out.")
    require_engine("serve", "starlette", "uvicorn")
    import uvicorn

    from langchain_localllm._langchain import loader
    from langchain_localllm._server.app import create_app
    from langchain_localllm._server.guards import Guards

    if not api_key and host not in ("127.0.0.1", "::1", "localhost"):
        click.echo(f"Anyone who can reach {host} can use the model. See --api-key.", err=True)
    with ExitStack() as stack:
        chat = llm = embedder = None
        if model:
            options = {"stream_tool_calls": True, **options}
            chat = stack.enter_context(loader.load_chat_model(model, **options))
            llm = stack.enter_context(loader.llm_for_chat(chat))
        if embeddings:  # As OpenAI's are: of length 1, and refused rather than cut.
            own = {"normalize": True, "truncate": False, "keep_alive": options.get("keep_alive")}
            embedder = stack.enter_context(loader.load_embeddings(embeddings, **own))
        guards = Guards(api_key, (host, *allow_host), max_body_bytes)
        app = create_app(chat, llm, embedder, guards)
        uvicorn.run(app, host=host, port=port, timeout_graceful_shutdown=5)
