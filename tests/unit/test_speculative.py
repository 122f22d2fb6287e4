"""When drafts are made, and that forced tokens need no pass of their own."""

import random

from langchain_localllm._runtime.scheduling.speculative import PromptLookupDrafter
from tests.support.scripted import scripted_llm


def drafted(prompt, reply):
    """The passes that the reply takes, and the draft tokens that were wasted."""
    drafter, tokens, passes, wasted = PromptLookupDrafter(), list(prompt), 0, 0
    while left := reply[len(tokens) - len(prompt) :]:
        draft = drafter.propose(tokens, 32)
        pairs = enumerate(zip(draft, left, strict=False))
        right = next((at for at, (a, b) in pairs if a != b), min(len(draft), len(left)))
        if draft:
            drafter.record(len(draft), right)
        tokens += left[: right + 1]
        passes, wasted = passes + 1, wasted + len(draft) - right
    return passes, wasted


def test_copy_takes_few_passes():
    text = random.Random(0).choices(range(1000), k=200)
    assert drafted(text, text)[0] < 20


def test_guesses_that_keep_missing_die_away():
    rng = random.Random(0)
    # Runs of four tokens recur all the time, and what follows them never does.
    text = [token for _ in range(200) for token in (1, 2, 3, 4, rng.randrange(10, 10**6))]
    assert drafted(text[:50], text[50:])[1] < 10


def test_forced_tokens_share_a_pass():
    llm = scripted_llm("name=a, colour=b")
    assert llm.invoke("Hi", regex="name=[ab], colour=[ab]") == "name=a, colour=b"
    assert len(llm.script.steps) == 3


def test_forced_tokens_stop_at_the_limit_and_at_a_stop_string():
    llm = scripted_llm("abcdef").bind(regex="abcdef")
    assert (llm.invoke("Hi", max_tokens=3), llm.invoke("Hi", stop=["de"])) == ("abc", "abc")
