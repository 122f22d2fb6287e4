"""An LCEL chain that streams: python cookbook/chain.py [MODEL]"""

import sys

from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate

from langchain_localllm import load_chat_model

PROMPT = ChatPromptTemplate([("system", "Answer in one sentence."), ("user", "What is {topic}?")])


def main(model: str = "HuggingFaceTB/SmolLM2-1.7B-Instruct") -> None:
    with load_chat_model(model, temperature=0, max_tokens=60) as chat:
        for text in (PROMPT | chat | StrOutputParser()).stream({"topic": "a glacier"}):
            print(text, end="", flush=True)
    print()


if __name__ == "__main__":
    main(*sys.argv[1:])
