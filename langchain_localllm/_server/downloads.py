"""Downloads what the served models need before the server starts, and nothing afterwards."""

import os
from typing import Any

from langchain_localllm._engines.llama_cpp.spec import OWN_HEAD
from langchain_localllm._engines.sizes import weights_size
from langchain_localllm._hub.gguf import find_gguf
from langchain_localllm._hub.projector import find_projector
from langchain_localllm._hub.sources import HubId, Source, locate

from .served import ServedModel


def download_missing(model: ServedModel) -> None:
    """Download the files of a model that the cache lacks."""
    sessions = model.new_sessions()
    engine, settings = sessions[0].engine, sessions[0].settings
    token: Any = settings.token and settings.token.get_secret_value()
    source = Source(locate(sessions[0].name), settings.revision, token)
    if lora := getattr(settings, "lora", None):
        engine.find_lora(os.fspath(lora), token)
    if engine.name == "llamacpp":
        path = find_gguf(source)
        if (draft := getattr(settings, "draft_model", None)) == OWN_HEAD:
            from langchain_localllm._engines.llama_cpp.draft_files import find_draft

            if isinstance(source.location, HubId):
                find_draft(draft, source, path, path)
            draft = None
        for name in filter(None, (draft, getattr(settings, "mmproj", None))):
            find_gguf(Source(locate(os.fspath(name)), token=token))
        # A load leaves the projector until the first image.
        if getattr(settings, "mmproj", False) is None and (found := find_projector(source, path)):
            found.fetch()
    elif not model.status:
        is_missing = isinstance(source.location, HubId) and not weights_size(engine, settings)
        # Only a load knows which files, base model or code a checkpoint needs.
        if is_missing or getattr(settings, "trust_remote_code", False):
            model.load(sessions)
            model.close()


def forbid_downloads() -> None:
    """Keep this process, and any that an engine starts, from connecting to the hub."""
    from huggingface_hub import constants

    os.environ["HF_HUB_OFFLINE"] = "1"
    constants.HF_HUB_OFFLINE = True
