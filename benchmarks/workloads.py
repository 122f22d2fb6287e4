"""Uses of a chat model. Each takes a side, a prompt set, and words that no cache has seen."""

from langchain_core.messages import HumanMessage, SystemMessage

from benchmarks.prompts import first


def rules(fresh, role, count, prompts=first.PROMPTS):
    """Return a system prompt with `count` rules of about 25 tokens each."""
    topics = prompts.topics
    lines = (
        prompts.rule.format(
            number=n + 1, role=role, topic=topics[n % 16], count=n % 3 + 2, other=topics[n * 7 % 16]
        )
        for n in range(count)
    )
    return SystemMessage(f"{fresh} {prompts.introduction.format(role=role)}\n" + "\n".join(lines))


def _short_questions(prompts):
    return [HumanMessage(prompts.short_question.format(topic=topic)) for topic in prompts.topics]


def single(side, prompts, fresh):
    return [side.ask([HumanMessage(f"{fresh} {prompts.story}")], 128)]


def batch(side, prompts, fresh, **sampling):
    questions = (prompts.long_question.format(topic=topic) for topic in prompts.topics)
    talks = [[HumanMessage(f"{n}{fresh} {question}")] for n, question in enumerate(questions)]
    return side.ask_all(talks, 48, **sampling)


def shared_prefix(side, prompts, fresh):
    system = rules(fresh, prompts.roles[0], 36, prompts)
    return side.ask_all([[system, question] for question in _short_questions(prompts)], 16)


def agents(side, prompts, fresh):
    talks = [[rules(f"{n}{fresh}", role, 22, prompts)] for n, role in enumerate(prompts.roles[1:])]
    replies = []
    for question in _short_questions(prompts)[:4]:
        for talk in talks:
            talk.append(question)
            replies.append(side.ask(talk, 16))
            talk.append(replies[-1])
    return replies


def structured(side, prompts, fresh):
    system = SystemMessage(f"{fresh} {prompts.extraction}")
    return [
        side.extract([system, HumanMessage(record)], prompts.schema, 200)
        for record in prompts.records
    ]


def rewrite(side, prompts, fresh):
    return [side.ask([HumanMessage(f"{fresh} {request}")], 96) for request in prompts.rewrites]


def tool_calls(side, prompts, fresh):
    return [_call(side, prompts, fresh, request) for request in prompts.requests]


def _call(side, prompts, fresh, request):
    system = SystemMessage(f"{fresh} {prompts.agent}")
    return side.call([system, HumanMessage(request)], prompts.tools, 100)


def sampled_batch(side, prompts, fresh):
    return batch(side, prompts, fresh, temperature=0.7, top_p=0.9)


def start_round(side, name, prompts, fresh):
    """Do what comes before a round's timing starts, and return the replies."""
    side.begin_round(fresh)
    # Peers keep the template's header from earlier rounds. Our new cache key would lose it.
    replies = [side.ask([HumanMessage("Hello")], 1)]
    if WORKLOADS[name] is tool_calls:
        replies.append(_call(side, prompts, fresh, prompts.opening_request))
    if WORKLOADS[name] is structured:  # An app has used its schema before, on another task.
        earlier = [SystemMessage("Invent an example."), HumanMessage("Any will do.")]
        replies.append(side.extract(earlier, prompts.schema, 200))
    return replies


def _by_name(*workloads):
    return {workload.__name__.replace("_", " "): workload for workload in workloads}


GENERAL = _by_name(single, batch, shared_prefix, agents, structured, rewrite)
WITH_NATIVE_TOOLS = _by_name(tool_calls, sampled_batch)
WORKLOADS = GENERAL | WITH_NATIVE_TOOLS
OPEN_ENDED = _by_name(structured, tool_calls)
"""Workloads whose replies end before their limit, so that one side may write more than another."""
