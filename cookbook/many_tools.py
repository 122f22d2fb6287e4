"""An agent with 100 tools that stays warm: python cookbook/many_tools.py [MODEL]

The model sees two tools, one that searches the others and one that calls them. That list never
changes, so the prefix cache keeps the start of every prompt.
"""

import sys
from itertools import product

from langchain.agents import create_agent
from langchain.agents.middleware import ToolSearchMiddleware
from langchain_core.messages import SystemMessage
from langchain_core.tools import StructuredTool

from langchain_localllm import load_chat_model

ROOMS = (
    *("attic", "bakery", "cellar", "foyer", "gallery", "garage", "greenhouse", "gym", "kitchen"),
    *("laundry", "library", "lounge", "nursery", "office", "pantry", "sauna", "stable", "studio"),
    *("theatre", "workshop"),
)
UNITS = {"temperature": "°C", "humidity": "%", "noise": "dB", "light": "lux", "power": "W"}
SYSTEM = SystemMessage(
    "You look after a building. Search for the tool that you need, then call it."
)


def sensor(room: str, quantity: str, value: int) -> StructuredTool:
    return StructuredTool.from_function(
        lambda: f"{value} {UNITS[quantity]}",
        name=f"{room}_{quantity}",
        description=f"Read the {quantity} in the {room}.",
    )


def main(model: str = "HuggingFaceTB/SmolLM3-3B") -> None:
    tools = [sensor(*pair, value=10 + n % 31) for n, pair in enumerate(product(ROOMS, UNITS))]
    search = ToolSearchMiddleware(searchable_tools=tools, loading="dispatch")
    with load_chat_model(model, temperature=0, max_tokens=200, reasoning=False) as chat:
        print(f"Read {chat.warm([SYSTEM], search.tools)} tokens before the first question.")
        agent = create_agent(chat, tools, system_prompt=SYSTEM, middleware=[search])
        for question in ("What is the humidity in the cellar?", "How much noise is in the gym?"):
            print(f"You:   {question}")
            for message in agent.invoke({"messages": [question]})["messages"]:
                if message.type == "ai":
                    usage = message.usage_metadata
                    cached = usage["input_token_details"]["cache_read"]
                    said = message.text or [(c["name"], c["args"]) for c in message.tool_calls]
                    print(f"Agent: {said} ({cached} of {usage['input_tokens']} tokens cached)")


if __name__ == "__main__":
    main(*sys.argv[1:])
