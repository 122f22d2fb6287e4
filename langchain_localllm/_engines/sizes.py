"""What can be known of a model's memory before it is loaded."""

from pathlib import Path

from langchain_localllm._hub.ggml import find_ggml
from langchain_localllm._hub.gguf import find_gguf, parts_of
from langchain_localllm._hub.sources import HubId

from . import hardware
from .spec import EngineSpec, LoadOptions, require_engine


def weights_size(engine: EngineSpec, options: LoadOptions) -> int:
    """Return the bytes of a model's weights on this machine, or 0 if they cannot be told."""
    if getattr(options, "rpc_servers", None):
        return 0
    source = options._source
    if engine.name == "llamacpp":
        first = find_gguf(source)
        return _size_of([first.with_name(name) for name in parts_of(first.name)])
    if engine.name == "ctransformers":
        return _size_of([find_ggml(source, getattr(options, "model_file", None)).path])
    if isinstance(folder := source.location, HubId):
        from huggingface_hub import try_to_load_from_cache

        config = try_to_load_from_cache(folder.repo, "config.json", revision=source.revision)
        if not isinstance(config, str):
            return 0
        folder = Path(config).parent
    # A folder may hold the same weights in several forms, of which one is loaded.
    forms = ("model*.safetensors", "*.safetensors", "*model*.bin")
    return next(filter(None, (_size_of(list(folder.glob(form))) for form in forms)), 0)


def _size_of(files: list[Path]) -> int:
    return sum(file.stat().st_size for file in files if file.exists())


def free_gpu_memory(engine: EngineSpec, options: LoadOptions) -> int | None:
    """Return the free bytes of the GPUs that a model would load onto, or None if it would not.

    A GPU that shares the host's memory counts as none.
    """
    places = [getattr(options, name, None) for name in ("device", "device_map", "n_gpu_layers")]
    if "cpu" in places or 0 in places or hardware.is_apple_silicon():
        return None
    if engine.name == "llamacpp":
        require_engine(engine.name, *engine.modules)
        from .llama_cpp import devices, native

        native.initialize()
        dedicated = [gpu for gpu in devices.local_gpus() if not gpu.is_integrated]
        return sum(gpu.free_bytes() for gpu in dedicated) if dedicated else None
    if engine.name in ("transformers", "vllm", "aphrodite"):
        require_engine(engine.name, "torch")
        import torch

        from .transformers.placement import free_memory

        gpus = {torch.device("cuda", index) for index in range(torch.cuda.device_count())}
        return free_memory(gpus) if gpus else None
    return None
