"""The commands. Each imports what it needs, so that --help is quick."""

import io
import sys
from pathlib import Path
from typing import Any

import click

from langchain_localllm._version import __version__

from .options import model_options
from .serve import ps, serve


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
@model_options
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
@model_options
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

    models = cached_models()
    for name, size, _ in models:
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
@model_options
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


main.add_command(serve)
main.add_command(ps)
