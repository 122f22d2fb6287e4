"""The labelled lines that `localllm info` prints about this machine and a model."""

import platform
from collections.abc import Iterable, Iterator
from importlib.metadata import packages_distributions, version

from langchain_localllm._engines import hardware, install
from langchain_localllm._engines.registry import ENGINES
from langchain_localllm._engines.spec import is_installed
from langchain_localllm._langchain.base import session_of
from langchain_localllm._langchain.chat import LocalChatModel
from langchain_localllm._version import __version__

Lines = Iterator[tuple[str, object]]

# Bytes per parameter, with a fifth more for the KV cache and the buffers.
_BYTES_PER_PARAMETER = {"Q4_K_M": 0.6 * 1.2, "Q8_0": 1.06 * 1.2, "16 bits": 2 * 1.2}


def machine() -> Lines:
    yield "langchain-localllm", __version__
    yield "Python", f"{platform.python_version()} on {platform.platform()}"
    modules = [m for spec in ENGINES.values() for m in (*spec.modules, *spec.embedding_modules)]
    providers = packages_distributions()
    names = (n for m in ("langchain_core", "llguidance", *modules) for n in providers.get(m, ()))
    for name in dict.fromkeys(names):
        yield name.replace("_", "-"), version(name)
    yield "CPU", f"{platform.machine()}, {hardware.performance_cores()} cores to compute on"
    yield "Free memory", f"{hardware.free_memory() / 1e9:.1f} GB"
    yield "GPU", hardware.find_gpu() or "none found"
    free = hardware.free_memory() / 1e9
    sizes = ", ".join(
        f"{free / size:.0f}B at {name}" for name, size in _BYTES_PER_PARAMETER.items()
    )
    yield "Fits in free memory", f"about {sizes}; a GPU's memory comes on top"
    yield from _install_advice()


def _install_advice() -> Lines:
    """Yield the command for llama.cpp or transformers, if it is missing or cannot use the GPU."""
    for extra, module, cure in (
        ("llamacpp", "llama_cpp", _cure_for_llama_cpp),
        ("transformers", "torch", _cure_for_torch),
    ):
        if not all(map(is_installed, ENGINES[extra].modules)):
            yield f"To add {extra}", f"in a clone, run {install.command_for(extra)}"
        elif hardware.find_gpu() and (command := cure()):
            yield f"GPU for {module}", f"not used by this build; run {command}"


def _cure_for_llama_cpp() -> str | None:
    try:
        from langchain_localllm._engines.llama_cpp.loading import cure_for_unused_gpu

        return cure_for_unused_gpu()
    except (ImportError, RuntimeError):  # A CUDA wheel, for one, fails without CUDA's libraries.
        return install.reinstall_llama_cpp()


def _cure_for_torch() -> str | None:
    from langchain_localllm._engines.transformers.placement import cure_for_unused_gpu

    return cure_for_unused_gpu()


def model(chat: LocalChatModel) -> Lines:
    info, found = session_of(chat).lease().info, chat.chat_format
    yield "Model", chat.model
    yield "Class", type(chat).__name__
    yield "Context", f"{info.context_length} tokens, {info.max_running} requests at once"
    yield "Call format", f"{found.tool_format}: {found.call_example!r}"
    yield "Reasoning", " ... ".join(found.reasoning_markers or ["none"])
    plan = info.memory
    yield "Devices", ", ".join(plan.devices) or "left to the engine"
    sizes = f"{plan.host_bytes / 1e9:.2f} GB of host memory, {plan.gpu_bytes / 1e9:.2f} GB on a GPU"
    yield "Memory plan", f"{sizes}; {plan.details}"


def show(lines: Iterable[tuple[str, object]]) -> None:
    for label, value in lines:
        print(f"{label:22}{value}", flush=True)
