"""For Hugging Face Inference Endpoints: put this file in a model's repository as handler.py.

To try it: python cookbook/handler.py [MODEL]
"""

import sys

from langchain_localllm import HuggingFacePipeline, create_completion


class EndpointHandler:
    def __init__(self, path: str) -> None:
        self.llm = HuggingFacePipeline(model=path, max_tokens=256, stop_on_repetition=True)

    def __call__(self, data: dict) -> str:
        """`parameters` takes sampling options, and none that would open a file."""
        request = {**data.get("parameters", {}), "prompt": data["inputs"], "stream": False}
        return create_completion(self.llm, **request)["choices"][0]["text"]


def main(model: str = "HuggingFaceTB/SmolLM2-1.7B-Instruct") -> None:
    handler = EndpointHandler(model)
    print(
        handler(
            {
                "inputs": "Row the boat. Row the boat. Row the boat.",
                "parameters": {"temperature": 0},
            }
        )
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
