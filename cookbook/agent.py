"""An agent that calls a tool and streams its answer: python cookbook/agent.py [MODEL]"""

import shutil
import sys

from langchain.agents import create_agent
from langchain_core.messages import ToolMessage

from langchain_localllm import load_chat_model


def get_free_disk_space() -> str:
    """Get the free disk space on this computer."""
    return f"{shutil.disk_usage('.').free // 10**9} GB"


def main(model: str = "ibm-granite/granite-4.0-350m") -> None:
    question = "How much free disk space does this computer have?"
    print(f"Loading {model} ...", flush=True)
    with load_chat_model(model, temperature=0) as chat:
        agent = create_agent(chat, [get_free_disk_space])
        print(f"You:   {question}", flush=True)
        for message, _ in agent.stream({"messages": [question]}, stream_mode="messages"):
            if isinstance(message, ToolMessage):
                print(f"Tool:  {message.name}() -> {message.text}\nAgent: ", end="", flush=True)
            else:
                print(message.text, end="", flush=True)
    print()


if __name__ == "__main__":
    main(*sys.argv[1:])
