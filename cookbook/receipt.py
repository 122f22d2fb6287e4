"""A picture of a receipt, read into a Pydantic model: python cookbook/receipt.py IMAGE [MODEL]"""

import base64
import mimetypes
import sys
from pathlib import Path

from pydantic import BaseModel, Field

from langchain_localllm import load_chat_model


class Receipt(BaseModel):
    shop: str = Field(max_length=40)
    total: float


def main(image: str, model: str = "HuggingFaceTB/SmolVLM-256M-Instruct") -> None:
    data = base64.b64encode(Path(image).read_bytes()).decode()
    content = [
        {"type": "image", "base64": data, "mime_type": mimetypes.guess_type(image)[0]},
        {"type": "text", "text": "Which shop is this receipt from, and what is the total?"},
    ]
    with load_chat_model(model, temperature=0, max_tokens=100) as chat:
        print(repr(chat.with_structured_output(Receipt).invoke([("user", content)])))


if __name__ == "__main__":
    main(*sys.argv[1:])
