"""An agent that remembers, and asks before it acts: python cookbook/approval.py [MODEL]"""

import sys

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from langchain_localllm import load_chat_model


def book_table(guests: int) -> str:
    """Book a table at the restaurant."""
    print(f"Booked a table for {guests}.")
    return "Booked. The booking number is 5172."


def decide(call: dict) -> dict:
    is_allowed = input(f"Allow {call['name']}({call['args']})? [y/N] ").lower().startswith("y")
    return {"type": "approve"} if is_allowed else {"type": "reject", "message": "The user said no."}


def main(model: str = "HuggingFaceTB/SmolLM2-1.7B-Instruct") -> None:
    with load_chat_model(model, temperature=0, max_tokens=80) as chat:
        approval = HumanInTheLoopMiddleware({"book_table": True})
        agent = create_agent(
            chat, [book_table], middleware=[approval], checkpointer=InMemorySaver()
        )
        thread = {"configurable": {"thread_id": "dinner"}}
        for question in ("Book a table for 4 guests.", "What was the booking number again?"):
            print(f"You:   {question}")
            state = agent.invoke({"messages": [question]}, thread)
            while "__interrupt__" in state:
                decisions = list(map(decide, state["__interrupt__"][0].value["action_requests"]))
                state = agent.invoke(Command(resume={"decisions": decisions}), thread)
            print(f"Agent: {state['messages'][-1].text}")


if __name__ == "__main__":
    main(*sys.argv[1:])
