"""Images through a checkpoint's own processor."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import PIL.Image
import torch
import transformers
from langchain_core.exceptions import ModelInvalidRequestError

from langchain_localllm._runtime.images import Image, ImageMemo
from langchain_localllm._runtime.prompt import Media, Part
from langchain_localllm._runtime.vision import PromptText, Vision
from langchain_localllm._runtime.vocabulary import Vocabulary

TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")


def load_processor(name: str, config: Any, hub_kwargs: Mapping[str, Any]) -> Any:
    kind = transformers.PROCESSOR_MAPPING.get(type(config), None)
    if kind is None:
        return transformers.AutoProcessor.from_pretrained(name, **hub_kwargs)
    # Leave out the video processor, which would need torchvision.
    parts = [part for part in kind.get_attributes() if part != "video_processor"]
    methods = {"get_attributes": classmethod(lambda _cls: parts)}
    return type(kind.__name__, (kind,), methods).from_pretrained(name, **hub_kwargs)  # type: ignore[attr-defined]


@dataclass(frozen=True)
class Expansion:
    """The tokens into which the processor expands one image's placeholder."""

    ids: list[int]
    span: range
    """The indexes in `ids` from the first image token to the last."""
    saved_positions: int


class ProcessorVision(Vision):
    def __init__(self, processor: Any, config: Any, rope_index: Callable[..., Any] | None) -> None:
        """Raise `ValueError` if the model reads images by cross-attention and not as tokens."""
        self._processor, self._rope_index = processor, rope_index
        self._image_id = config.image_token_id
        self._expansions = ImageMemo[Expansion]()
        self._lock = threading.Lock()  # A processor sets its tokenizer's padding on each call.
        is_gemma3 = config.model_type == "gemma3"
        self.placeholder = processor.boi_token if is_gemma3 else str(processor.image_token)
        self.chat_template = processor.chat_template
        inputs, _ = self._process(PIL.Image.new("RGB", (64, 64)))
        if "cross_attention_mask" in inputs:
            raise ValueError("it reads images through cross-attention")

    def encode(self, prompt: PromptText, vocabulary: Vocabulary) -> list[Part]:
        """Expand the placeholders and tokenize the whole text at once, as the processor does."""
        text, cuts = prompt.text, list(prompt.cuts)
        for at, image in reversed(prompt.images):
            expanded = "".join(map(vocabulary.spell, self.expansion(image).ids))
            text = text[:at] + expanded + text[at + len(self.placeholder) :]
            cuts = [cut + (len(expanded) - len(self.placeholder)) * (cut > at) for cut in cuts]
        ids = vocabulary.encode_prompt(text, cuts)
        parts: list[Part] = []
        for _, image in prompt.images:
            own, start = self.expansion(image), ids.index(self._image_id)
            tokens = own.ids[own.span.start : own.span.stop]
            parts += [ids[:start], Media(image.digest, tokens, image, 0, own.saved_positions)]
            ids = ids[start + len(tokens) :]
        return [*parts, ids]

    def expansion(self, image: Image) -> Expansion:
        return self._expansions.get(image, self._expand)

    def pixels(self, image: Image) -> PIL.Image.Image:
        return image.pixels(keeps_alpha=bool(self._processor.image_processor.do_convert_rgb))

    def inputs(self, media: Media, cached: int, position: int) -> dict[str, Any]:
        """Return the extra model inputs for prefilling an image after `cached` tokens."""
        inputs, span = self._process(self.pixels(media.image))
        if self._rope_index:
            inputs["position_ids"] = self._positions(inputs, span) + position
        for name in inputs.keys() & TOKEN_TYPES:  # Masks index token types from position 0.
            inputs[name] = torch.nn.functional.pad(inputs[name][:, span], (cached, 0))
        return {n: value for n, value in inputs.items() if n not in ("input_ids", "attention_mask")}

    def _expand(self, image: Image) -> Expansion:
        try:
            inputs, span = self._process(self.pixels(image))
        except ValueError as error:
            raise ModelInvalidRequestError(f"This model cannot take an image: {error}") from error
        used = int(self._positions(inputs, span).max()) + 1 if self._rope_index else len(span)
        return Expansion(inputs["input_ids"][0].tolist(), span, len(span) - used)

    def _process(self, pixels: PIL.Image.Image) -> tuple[dict[str, Any], range]:
        with self._lock:
            inputs = self._processor(
                text=self.placeholder,
                images=[pixels],
                add_special_tokens=False,
                return_tensors="pt",
            )
        places = (inputs["input_ids"][0] == self._image_id).nonzero()[:, 0].tolist()
        return dict(inputs), range(places[0], places[-1] + 1)

    def _positions(self, inputs: Mapping[str, Any], span: range) -> torch.Tensor:
        """Return the M-RoPE position ids of an image's tokens: a time, a row and a column each."""
        assert self._rope_index
        types = {name: inputs[name][:, span] for name in inputs.keys() & TOKEN_TYPES}
        ids, grid = inputs["input_ids"][:, span], inputs["image_grid_thw"]
        return self._rope_index(ids, image_grid_thw=grid, **types)[0]


def find_vision(make: Callable[[], ProcessorVision]) -> tuple[ProcessorVision | None, str]:
    """Return the result of `make`, or None and the reason, so that the model still serves text."""
    try:
        return make(), ""
    except Exception as error:
        return None, f"Its image processor cannot be used: {' '.join(str(error).split())}"
