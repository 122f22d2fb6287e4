"""The engines, by name."""

from collections.abc import Callable

from langchain_localllm._hub.sources import Location

from .ctransformers.spec import CTRANSFORMERS
from .llama_cpp.spec import LLAMA_CPP
from .mlx.spec import MLX
from .spec import EngineSpec
from .transformers.spec import TRANSFORMERS
from .vllm.spec import APHRODITE, VLLM

ENGINES = {
    spec.name: spec for spec in (LLAMA_CPP, TRANSFORMERS, VLLM, APHRODITE, CTRANSFORMERS, MLX)
}


def engine_for(
    location: Location, among: Callable[[EngineSpec], bool] = lambda _: True
) -> EngineSpec:
    """Return the engine with the strongest claim on a model. A preferred engine wins a tie."""
    candidates = filter(among, ENGINES.values())
    return max(candidates, key=lambda spec: (spec.claims(location), spec.is_preferred()))
