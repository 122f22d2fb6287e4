"""Uses of a chat model. Each takes a side, and words to begin with that no cache has seen."""

from langchain_core.messages import HumanMessage, SystemMessage

from benchmarks.batching import TOPICS
from benchmarks.conversation_cases import OFFICE

_ROLES = ("librarian", "harbour pilot", "gardener")
_REWRITTEN = (
    "The ferry leaves the north pier at seven each morning, and calls at two islands before it "
    "reaches the mainland. Passengers with bicycles should board first, by the ramp at the stern. "
    "Tea and sandwiches are sold on the upper deck, where dogs are welcome if they are kept on a "
    "lead. In rough weather the captain may leave out the second island, and tickets for it are "
    "then refunded at the kiosk. The last boat back sails at half past six, except on Sundays, "
    "when it waits for the evening train. Children under five travel free, and everyone else can "
    "buy a weekly pass that also covers the bus to the old lighthouse and the museum of tides."
)
_PEOPLE = (
    "Ana Silva, 34, is a nurse in Porto. She has 2 children and owns a car.",
    "Tom Berg is a baker from Oslo. He is 51, has no children, and does not own a car.",
    "Mei Tanaka teaches in Osaka. At 28 she has 1 child, and she owns a car.",
)
_FIELDS = {
    "name": "string",
    "age": "integer",
    "job": "string",
    "city": "string",
    "children": "integer",
    "has_car": "boolean",
}
SCHEMA = {
    "title": "Person",
    "type": "object",
    "properties": {name: {"type": kind} for name, kind in _FIELDS.items()},
    "required": list(_FIELDS),
}


def rules(fresh, role, count):
    """About 25 tokens for each rule."""
    lines = (
        f"Rule {n + 1}: when a visitor asks the {role} about {TOPICS[n % 16]}, give {n % 3 + 2} "
        f"facts and mention {TOPICS[n * 7 % 16]}."
        for n in range(count)
    )
    return SystemMessage(f"{fresh} You are a {role}.\n" + "\n".join(lines))


def single(side, fresh):
    return [side.ask([HumanMessage(f"{fresh} Write a long story about a lighthouse.")], 128)]


def batch(side, fresh, **sampling):
    questions = [f"{n}{fresh} Explain {topic} in detail." for n, topic in enumerate(TOPICS)]
    return side.ask_all([[HumanMessage(question)] for question in questions], 48, **sampling)


def shared_prefix(side, fresh):
    system = rules(fresh, "guide", 36)
    return side.ask_all([[system, HumanMessage(f"Tell me about {topic}.")] for topic in TOPICS], 16)


def agents(side, fresh):
    talks, replies = [[rules(f"{n}{fresh}", role, 22)] for n, role in enumerate(_ROLES)], []
    for topic in TOPICS[:4]:
        for talk in talks:
            talk.append(HumanMessage(f"Tell me about {topic}."))
            replies.append(side.ask(talk, 16))
            talk.append(replies[-1])
    return replies


def structured(side, fresh):
    system = SystemMessage(f"{fresh} Extract the person's details as JSON.")
    return [side.extract([system, HumanMessage(person)], SCHEMA, 200) for person in _PEOPLE]


def rewrite(side, fresh):
    request = f'{fresh} Copy this text exactly, but write "ship" for "boat".\n\n{_REWRITTEN}'
    return [side.ask([HumanMessage(request)], 128)]


def read_the_tools(side, fresh, requests=("What is the weather in Oslo?",)):
    system = SystemMessage(f"{fresh} You are an office assistant.")
    return [side.call([system, HumanMessage(request)], OFFICE.tools, 100) for request in requests]


def tool_calls(side, fresh):
    return read_the_tools(side, fresh, OFFICE.requests[:8])


def sampled_batch(side, fresh):
    return batch(side, fresh, temperature=0.7, top_p=0.9)


def _by_name(*workloads):
    return {workload.__name__.replace("_", " "): workload for workload in workloads}


GENERAL = _by_name(single, batch, shared_prefix, agents, structured, rewrite)
WITH_NATIVE_TOOLS = _by_name(tool_calls, sampled_batch)
WORKLOADS = GENERAL | WITH_NATIVE_TOOLS
UNTIMED_START = {tool_calls: read_the_tools}
