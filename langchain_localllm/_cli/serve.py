"""`localllm serve` and `localllm ps`. Each imports what it needs, so that --help is quick."""

import ctypes
import ipaddress
import json
import os
import re
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from .options import model_options, parse_options

if TYPE_CHECKING:
    from langchain_localllm._server.catalog import Catalog

_KEY_VARIABLE = "LOCALLLM_API_KEY"
_M_ARENA_MAX = -8


class _ApiKey(click.types.StringParamType):
    name = "key"
    envvar_list_splitter = "\n"  # By default a key with a space would become two weaker ones.

    def convert(self, value: Any, param: Any, ctx: Any) -> str:
        if not (key := str(value).strip()):
            self.fail("The API key is empty. Give one, or leave --api-key out.")
        return key


def _parse_size(_ctx: object, _parameter: object, text: str | None) -> int | None:
    from pydantic import ByteSize, TypeAdapter

    with suppress(ValueError):
        # A bare number is refused, since nobody means 12 bytes.
        if text is None or text[-1:].isalpha():
            return None if text is None else int(TypeAdapter(ByteSize).validate_python(text))
    raise click.BadParameter(f"{text!r} is no size. Write it with a unit, such as 12GB.")


def _parse_origins(_ctx: object, _parameter: object, given: tuple[str, ...]) -> list[str]:
    origins = [origin.lower().removesuffix("/") for origin in given]
    if wrong := [one for one in origins if not re.fullmatch(r"[a-z][\w+.-]*://[^/*\s]+", one)]:
        raise click.BadParameter(
            f"{wrong[0]!r} is no origin. Name each site, such as http://localhost:3000."
        )
    return origins


@click.command(context_settings={"show_default": True})
@click.argument("model", required=False)
@model_options
@click.option("--embeddings", metavar="MODEL", help="The model that answers /v1/embeddings.")
@click.option("--reranker", metavar="MODEL", help="The model that answers /v1/rerank.")
@click.option("--config", type=click.Path(path_type=Path), help="A TOML file of models by name.")
@click.option("--max-memory", metavar="SIZE", callback=_parse_size, help="For all models: 12GB.")
@click.option("--host", default="127.0.0.1", help="Where to listen. 0.0.0.0 lets others in.")
@click.option("--port", default=8000, type=click.IntRange(0, 65535))
@click.option(
    "--api-key",
    type=_ApiKey(),
    multiple=True,
    envvar=_KEY_VARIABLE,
    show_envvar=True,
    help="What clients must send. Repeat it for clients that must not share cached prompts.",
)
@click.option("--no-api-key", is_flag=True, help="Listen beyond loopback without a key.")
@click.option("--allow-host", multiple=True, metavar="NAME", help="A name by which clients come.")
@click.option(
    "--allow-origin",
    multiple=True,
    metavar="URL",
    callback=_parse_origins,
    help="A site whose pages may call the server.",
)
@click.option("--max-body-bytes", default=16 << 20, type=click.IntRange(1), help="Of one request.")
@click.option(
    "--upload-timeout",
    default=60.0,
    type=click.FloatRange(0, min_open=True),
    help="Seconds for a request's body to arrive.",
)
def serve(model: str | None, options: dict[str, Any], host: str, port: int, **flags: Any) -> None:
    """Share models between processes, through OpenAI's API.

    Without a MODEL or a --config, it offers every cached model. Any option of the chat classes can
    follow, and those of other kinds as embeddings.NAME=VALUE or reranker.NAME=VALUE.

    \b
      localllm serve model.gguf n_ctx=8192 --embeddings embedder.gguf
      localllm serve --config models.toml
      ChatOpenAI(base_url="http://localhost:8000/v1", api_key="none", model="agent")
    """
    from langchain_localllm._engines.spec import require_engine

    _check_exposure(host, has_key=bool(flags["api_key"]), no_api_key=flags["no_api_key"])
    _use_one_heap()
    require_engine("serve", "starlette", "uvicorn", "prometheus_client")
    from langchain_localllm._server.app import Server
    from langchain_localllm._server.downloads import forbid_downloads
    from langchain_localllm._server.guards import Guards
    from langchain_localllm._server.memory import MemoryBudget
    from langchain_localllm._server.service import Service

    if model and re.match(r"[\w.]+=", model) and not os.path.exists(model):
        options = {**parse_options([model]), **options}
        model = None
    named = {"chat": model, "embeddings": flags["embeddings"], "reranker": flags["reranker"]}
    budget = MemoryBudget(flags["max_memory"])  # It measures the memory before any load.
    catalog = _catalog(named, flags["config"], options, loads_now=flags["max_memory"] is None)
    forbid_downloads()
    guards = Guards(
        flags["api_key"],
        (host, *flags["allow_host"]),
        flags["allow_origin"],
        flags["max_body_bytes"],
        flags["upload_timeout"],
    )
    click.echo(f"Serving {', '.join(catalog.names)}", err=True)
    # uvicorn raises the signal again once it has stopped, which would skip the exit hooks.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with suppress(KeyboardInterrupt):
        Server(Service(catalog, budget), guards, host=host, port=port).run()


def _use_one_heap() -> None:
    """Have glibc keep one heap for all threads, so that an evicted model's memory is returned.

    `malloc_trim` leaves up to 64 MB at the top of each further heap, and there are 8 for each core.
    """
    if sys.platform == "linux" and "MALLOC_ARENA_MAX" not in os.environ:
        getattr(ctypes.CDLL(None), "mallopt", lambda *_: None)(_M_ARENA_MAX, 1)


def _check_exposure(host: str, *, has_key: bool, no_api_key: bool) -> None:
    if has_key and no_api_key:
        raise click.UsageError(f"--no-api-key contradicts --api-key and {_KEY_VARIABLE}.")
    with suppress(ValueError):
        if host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback:
            return
    if not (has_key or no_api_key):
        raise click.UsageError(
            f"With --host {host}, other machines can use your models. Give --api-key KEY, or "
            "--no-api-key if all who can reach this one may."
        )


def _catalog(
    named: dict[Any, str | None], file: Path | None, options: dict[str, Any], *, loads_now: bool
) -> "Catalog":
    """Return the models to serve, with their files downloaded."""
    from langchain_localllm._server import config
    from langchain_localllm._server.catalog import Catalog
    from langchain_localllm._server.downloads import download_missing

    given = [config.ModelConfig(m, kind, {"model": m}) for kind, m in named.items() if m]
    if given and file:
        raise click.UsageError("Give either --config, or a MODEL, --embeddings and --reranker.")
    if not (given or file):
        if not (cached := config.cached_configs()):
            raise click.UsageError(
                "No model is cached. Give a MODEL or a --config, or run `localllm pull MODEL`."
            )
        return Catalog([one.served() for one in config.with_options(cached, options)])
    models = config.with_options(config.read_config(file) if file else given, options)
    catalog = config.checked_catalog(models, takes_any_name=bool(given))
    for one in catalog.models:
        if given and loads_now:  # So that a bad file is refused at the start.
            one.load(one.new_sessions())
        download_missing(one)
    return catalog


@click.command(context_settings={"show_default": True})
@click.option("--url", default="http://127.0.0.1:8000", help="The server's address.")
@click.option("--api-key", type=_ApiKey(), multiple=True, envvar=_KEY_VARIABLE, show_envvar=True)
def ps(url: str, api_key: tuple[str, ...]) -> None:
    """Show the models that a running server has loaded."""
    models = _list_models(url, api_key[0] if api_key else None)
    rows = [
        (
            model["id"],
            model["kind"] or "",
            f"{model['memory_bytes'] / 1e9:.2f} GB",
            str(model["open_requests"]),
            _describe_state(model),
        )
        for model in models
        if model["loaded"] or model["open_requests"]
    ]
    if not rows:
        return click.echo(f"None of the server's {len(models)} models is loaded.", err=True)
    rows.insert(0, ("NAME", "KIND", "MEMORY", "REQUESTS", "STATE"))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        click.echo("  ".join(map(str.ljust, row, widths)).rstrip())


def _describe_state(model: dict[str, Any]) -> str:
    if not model["loaded"]:
        return "waiting to load"
    return "busy" if model["open_requests"] else f"idle for {model['idle_seconds']:.0f} s"


def _list_models(url: str, api_key: str | None) -> list[dict[str, Any]]:
    from http.client import HTTPException
    from urllib.error import HTTPError
    from urllib.request import ProxyHandler, Request, build_opener

    base = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    request = Request(f"{base}/v1/models")
    if api_key:
        request.add_unredirected_header("Authorization", f"Bearer {api_key}")
    try:
        # A proxy in the environment is for the internet, and must not see the key.
        with build_opener(ProxyHandler({})).open(request, timeout=30) as response:
            models: list[dict[str, Any]] = json.load(response)["data"]
        if all("loaded" in model for model in models):
            return models
    except HTTPError as error:
        advice = " Give its key with --api-key." if error.code == 401 else ""
        raise click.ClickException(f"{base} answers with {error.code}.{advice}") from None
    except OSError as error:
        problem = f"No server answers at {base} ({getattr(error, 'reason', error)})."
        raise click.ClickException(f"{problem} Run `localllm serve`, or give --url.") from None
    except (ValueError, LookupError, TypeError, HTTPException):
        pass
    raise click.ClickException(f"The server at {base} is not `localllm serve`. Give --url.")
