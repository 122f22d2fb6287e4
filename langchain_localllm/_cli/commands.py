"""The commands. Each imports what it needs, so that --help is quick."""

import io
import json
import sys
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

        if isinstance(sys.stdout, io.TextIOWrapper):  # Its encoding may lack a reply's characters.
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            return super().invoke(ctx)
        except BrokenPipeError:  # Click ends quietly, as after `| head`.
            raise
        except (ModelError, ValueError, ImportError, OSError) as error:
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

    With a MODEL, load it, and show its kind, context, memory and call syntax too.

    \b
      localllm info model.gguf n_ctx=4096
    """
    from langchain_localllm._langchain.loader import load_chat_model

    from . import encoder_report, report

    report.show(report.machine())
    if model and (encoder := encoder_report.load_if_encoder(model, options)):
        with encoder:
            report.show(encoder_report.describe(encoder))
    elif model:
        with load_chat_model(model, **options) as chat:
            report.show(report.model(chat))


@main.command()
@click.argument("model")
@_model_options
def check(model: str, options: dict[str, Any]) -> None:
    """Test a MODEL on this machine, and exit with 1 if anything is wrong.

    Give it the options that you load the model with.

    \b
      localllm check model.gguf n_gpu_layers=20
    """
    from .check.command import check_model

    raise SystemExit(0 if check_model(model, options) else 1)


@main.command()
@click.argument("model")
@click.option("--revision", help="A branch, tag or commit.")
def pull(model: str, revision: str | None) -> None:
    """Download a MODEL into the Hugging Face cache.

    It then loads without a connection. Pull it again to get a newer upload. A gated one needs
    HF_TOKEN.

    \b
      localllm pull owner/repo:Q4_K_M
    """
    from pkgutil import resolve_name

    from langchain_localllm._engines.registry import engine_for
    from langchain_localllm._hub.cache import download_checkpoint
    from langchain_localllm._hub.projector import find_projector
    from langchain_localllm._hub.sources import Source, locate

    if isinstance(location := locate(model), Path):
        raise click.ClickException(f"{location} is on this machine already.")
    own, source = engine_for(location).download, Source(location, revision, refresh=True)
    found = (resolve_name(own) if own else download_checkpoint)(source)
    if isinstance(found, Path) and found.is_file() and (projector := find_projector(source, found)):
        projector.fetch()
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
def rm(model: str) -> None:
    """Delete a MODEL from the Hugging Face cache.

    Name it as `localllm list` does, or by its quantisation. Other programs share this cache.

    \b
      localllm rm owner/repo:Q4_K_M
    """
    from langchain_localllm._hub.removal import remove_cached
    from langchain_localllm._hub.sources import parse_hub_id

    if Path(model).expanduser().is_file():
        raise click.ClickException(f"{model} is your own file. This deletes only cached models.")
    click.echo(f"Deleted {model}: {remove_cached(parse_hub_id(model)) / 1e9:.2f} GB")


@main.command()
@click.argument("model")
@_model_options
@click.option("--system", help="The system message.")
def chat(model: str, options: dict[str, Any], system: str | None) -> None:
    """Talk to a MODEL in the terminal.

    Any option of the chat classes can follow it. Piped text is one message, and only its reply
    goes to stdout.

    \b
      localllm chat model.gguf temperature=0 --system "Be brief."
      localllm chat model.gguf --system "Summarise this." < notes.txt
    """
    from langchain_localllm._langchain.loader import load_chat_model

    from .conversation import answer_once, converse, piped_message

    message = piped_message()
    with load_chat_model(model, **options) as loaded:
        if message is None:
            converse(loaded, system)
        else:
            answer_once(loaded, system, message)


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
