"""Translates the Hugging Face hub's errors into LangChain's, with advice."""

from collections.abc import Iterator
from contextlib import contextmanager

from langchain_core import exceptions


@contextmanager
def explain_hub_errors(repo: str) -> Iterator[None]:
    """Re-raise hub errors as LangChain's, including those that transformers wraps in OSError."""
    from huggingface_hub import errors

    try:
        yield
    except Exception as error:
        cause = error.__cause__ if type(error) is OSError and error.__cause__ else error
        if isinstance(cause, errors.GatedRepoError):
            raise exceptions.ModelPermissionDeniedError(
                f"{repo} is gated. Ask for access at https://huggingface.co/{repo}, then run "
                "`hf auth login` or set HF_TOKEN."
            ) from error
        if isinstance(cause, errors.RepositoryNotFoundError | errors.RevisionNotFoundError):
            raise exceptions.ModelNotFoundError(
                f"{repo!r} is neither a path here nor a Hugging Face repository with that "
                "revision. Check its spelling; for a private one, set HF_TOKEN."
                + ("" if "/" in repo else f" It may be Ollama's name. {naming_advice(repo)}")
            ) from error
        # A failed download reports a missing file, and has the HTTP error as its cause.
        status = _status_of(cause) or _status_of(cause.__cause__)
        if status in (401, 403):
            raise exceptions.ModelPermissionDeniedError(
                f"The hub refuses access to {repo!r} (status {status}). Check that HF_TOKEN or the "
                "stored login may read it, and that no proxy blocks the hub."
            ) from error
        if status == 429:
            raise exceptions.ModelRateLimitError(
                f"The hub is limiting requests for {repo!r} (status 429). Try again in a few "
                "minutes; with HF_TOKEN set, it allows more."
            ) from error
        if status >= 500:
            raise exceptions.ModelConnectionError(
                f"The hub cannot serve {repo!r} now (status {status}). Try again later."
            ) from error
        if status >= 400 and status != 404:
            raise exceptions.ModelConnectionError(
                f"The hub answers a request for {repo!r} with status {status}. Check the name, "
                "and any mirror or proxy that HF_ENDPOINT or HTTPS_PROXY names."
            ) from error
        if isinstance(cause, errors.LocalEntryNotFoundError | errors.OfflineModeIsEnabled):
            raise exceptions.ModelConnectionError(
                f"{repo!r} is neither a path here nor in the Hugging Face cache, and the hub "
                "cannot be reached. Check the name and the connection, and unset HF_HUB_OFFLINE."
            ) from error
        # Matched by name, since the hub's releases use different HTTP libraries.
        is_transport = any(kind.__name__ == "TransportError" for kind in type(cause).__mro__)
        if is_transport or "Consistency check failed" in str(cause):
            raise exceptions.ModelConnectionError(
                f"The download of {repo!r} was interrupted ({cause}). Try again."
            ) from error
        raise


def _status_of(error: BaseException | None) -> int:
    return int(getattr(getattr(error, "response", None), "status_code", 0))


def naming_advice(ollama_name: str) -> str:
    words = ollama_name.removesuffix(":latest").replace(":", " ")
    return (
        f'Search Hugging Face for "{words} GGUF", and name that repository with a quantisation, as '
        f'in "Qwen/Qwen3-8B-GGUF:Q4_K_M". Or give the path of the file that Ollama has: the FROM '
        f"line of `ollama show {ollama_name} --modelfile`."
    )
