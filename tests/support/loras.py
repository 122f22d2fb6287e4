"""Small random LoRAs for SmolLM2-135M, which are strong enough to change what it writes."""

import json

import numpy as np
from safetensors.numpy import save_file

from tests.support.models import SMALL

_RANK, _WIDTH, _VALUES, _LAYERS = 8, 576, 192, range(0, 30, 3)


def _matrices(seed, width):
    random = np.random.default_rng(seed)
    shapes = (_RANK, width), (_VALUES, _RANK)
    return {n: [random.normal(0, 0.3, s).astype(np.float32) for s in shapes] for n in _LAYERS}


def write_peft(folder, seed=0, width=_WIDTH):
    folder.mkdir(exist_ok=True)
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": _RANK, "lora_alpha": _RANK}
    config |= {"target_modules": ["v_proj"], "layers_to_transform": list(_LAYERS)}
    config |= {"base_model_name_or_path": SMALL}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    tensors = {
        f"base_model.model.model.layers.{layer}.self_attn.v_proj.lora_{side}.weight": matrix
        for layer, pair in _matrices(seed, width).items()
        for side, matrix in zip("AB", pair, strict=True)
    }
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder


def write_gguf(path, seed=0, width=_WIDTH):
    import gguf

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", _RANK)
    for layer, pair in _matrices(seed, width).items():
        for side, matrix in zip("ab", pair, strict=True):
            writer.add_tensor(f"blk.{layer}.attn_v.weight.lora_{side}", matrix)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()
    return path


def write_mlx(folder, seed=0, width=_WIDTH):
    folder.mkdir(exist_ok=True)
    parameters = {"rank": _RANK, "scale": 1.0, "dropout": 0.5, "keys": ["self_attn.v_proj"]}
    config = {"fine_tune_type": "lora", "num_layers": 30, "lora_parameters": parameters}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    tensors = {
        f"model.layers.{layer}.self_attn.v_proj.lora_{side}": matrix.T.copy()
        for layer, pair in _matrices(seed, width).items()
        for side, matrix in zip("ab", pair, strict=True)
    }
    save_file(tensors, folder / "adapters.safetensors")
    return folder


def write_lora(engine, path, **options):
    return {"llamacpp": write_gguf, "mlx": write_mlx}.get(engine.name, write_peft)(path, **options)
