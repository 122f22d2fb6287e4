"""The interface by which a vision model turns text with images into prompt parts."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from .images import Image
from .prompt import Part
from .vocabulary import Vocabulary


@dataclass(frozen=True)
class PromptText:
    text: str
    cuts: tuple[int, ...] = ()
    """Offsets that no token may span."""
    images: tuple[tuple[int, Image], ...] = ()
    """Each image, with the offset of its placeholder in `text`."""


class Vision(ABC):
    """Encodes prompts that hold images, for one model. It is thread-safe."""

    placeholder: str
    is_templated: bool = True
    """Whether the chat template writes the placeholder, with whatever belongs around it."""

    @abstractmethod
    def encode(self, prompt: PromptText, vocabulary: Vocabulary) -> list[Part]: ...

    def _interleaved(
        self,
        prompt: PromptText,
        vocabulary: Vocabulary,
        parts_of: Callable[[Image], Sequence[Part]],
    ) -> list[Part]:
        """Tokenize each text between images separately, and insert `parts_of` each image."""
        parts: list[Part] = []
        start = 0
        for end, image in [*prompt.images, (len(prompt.text), None)]:
            encode = vocabulary.encode_with_cuts if parts else vocabulary.encode_prompt
            cuts = [at - start for at in prompt.cuts if start < at < end]
            parts += [encode(prompt.text[start:end], cuts), *(parts_of(image) if image else ())]
            start = end + len(self.placeholder)
        return parts
