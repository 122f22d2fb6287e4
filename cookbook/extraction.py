"""Data from many documents, in one batch: python cookbook/extraction.py [MODEL]"""

import sys

from pydantic import BaseModel, Field

from langchain_localllm import load_chat_model

DOCUMENTS = [
    "An order for 12 chairs has come in from Bergen.",
    "Please send 3 lamps to our shop in Porto.",
    "The office in Osaka needs 40 desks by spring.",
]


class Order(BaseModel):
    city: str = Field(max_length=40)
    product: str = Field(max_length=40)
    quantity: int


def main(model: str = "HuggingFaceTB/SmolLM2-1.7B-Instruct") -> None:
    with load_chat_model(model, temperature=0, max_tokens=100) as chat:
        # The schema's instructions are read once, and a document that fails costs no other.
        for order in chat.with_structured_output(Order).batch(DOCUMENTS, return_exceptions=True):
            print(repr(order))


if __name__ == "__main__":
    main(*sys.argv[1:])
