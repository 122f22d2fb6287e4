"""A conversation that outgrows its context: python cookbook/summary.py [MODEL]"""

import sys

from langchain.agents import create_agent
from langchain.agents.middleware import SummarizationMiddleware
from langgraph.checkpoint.memory import InMemorySaver

from langchain_localllm import load_chat_model

QUESTIONS = [
    f"What is worth seeing in {city}?" for city in ("Rome", "Cairo", "Lima", "Kyoto", "Oslo")
]


def main(model: str = "HuggingFaceTB/SmolLM2-1.7B-Instruct") -> None:
    # A small context shows the effect within a few turns.
    with load_chat_model(model, temperature=0, max_tokens=48, n_ctx=512) as chat:
        summarising = SummarizationMiddleware(
            chat,
            trigger=("fraction", 0.4),
            keep=("messages", 1),
            token_counter=chat.get_num_tokens_from_messages,
            summary_prompt="{messages}\n\nSum up this conversation in one sentence.",
        )
        agent = create_agent(chat, middleware=[summarising], checkpointer=InMemorySaver())
        for question in QUESTIONS:
            state = agent.invoke({"messages": [question]}, {"configurable": {"thread_id": "trip"}})
            print(f"{len(state['messages'])} messages kept: {state['messages'][-1].text!r}")


if __name__ == "__main__":
    main(*sys.argv[1:])
