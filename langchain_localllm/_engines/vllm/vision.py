"""Passes images to vLLM, which runs the checkpoint's processor on them itself."""

from typing import Any

from langchain_localllm._runtime.images import Image
from langchain_localllm._runtime.prompt import Media, Part, Prompt
from langchain_localllm._runtime.vision import PromptText
from langchain_localllm._runtime.vocabulary import Vocabulary

from ..transformers.vision import ProcessorVision


class EngineVision(ProcessorVision):
    """Runs the processor ahead of vLLM, only to count an image's tokens and to refuse bad ones."""

    def encode(self, prompt: PromptText, vocabulary: Vocabulary) -> list[Part]:
        def whole(image: Image) -> list[Part]:
            return [Media(image.digest, self.expansion(image).ids, image)]

        return self._interleaved(prompt, vocabulary, whole)

    def engine_prompt(
        self, prompt: Prompt, reply: list[int], vocabulary: Vocabulary
    ) -> dict[str, Any]:
        placeholder, media = vocabulary.encode(self.placeholder), prompt.media.values()
        parts = (placeholder if isinstance(part, Media) else part for part in prompt.parts)
        return {
            "prompt_token_ids": [token for part in parts for token in part] + reply,
            "multi_modal_data": {"image": [self.pixels(one.image) for one in media]},
            "multi_modal_uuids": {"image": [one.digest for one in media]},
        }
