"""The multi-turn benchmark scores a turn by its effects and results, after the true history."""

import pytest
from langchain_core.messages import AIMessage

from benchmarks.turns import SPARE_REPLIES, Conversation, Simulation, Turn, play

ADD, COUNT = ("add", {"coins": 2}), ("count", {})


class Jar:
    def __init__(self):
        self.coins = 0
        self._looks = 0

    def add(self, coins):
        self.coins += coins
        return "added"

    def count(self):
        self._looks += 1
        return {"coins": self.coins}

    def smash(self):
        self.coins = None


def conversation(*true_calls):
    start = Simulation(dict.fromkeys(("add", "count"), Jar()))
    return Conversation("jar", [], start, [Turn("Go on.", calls) for calls in true_calls])


def scripted(*replies):
    """Return a model that makes these calls, one list to a reply, and the prompts it was sent."""
    left, prompts = iter(replies), []

    def respond(messages):
        prompts.append([message.text for message in messages])
        calls = [{"name": name, "args": args, "id": name} for name, args in next(left, [])]
        return AIMessage("", tool_calls=calls)

    return respond, prompts


@pytest.mark.parametrize(
    ("replies", "right"),
    [
        pytest.param([[ADD], [COUNT]], True, id="one by one"),
        pytest.param([[ADD, COUNT]], True, id="at once"),
        pytest.param([[COUNT], [ADD], [COUNT]], True, id="a harmless extra call"),
        pytest.param([[("add", {"notes": 2})], [ADD], [COUNT]], True, id="a corrected mistake"),
        pytest.param([[("smash", {})], [ADD], [COUNT]], True, id="an unlisted method does not run"),
        pytest.param([[ADD]], False, id="a missing result"),
        pytest.param([[ADD], [COUNT], [ADD]], False, id="another state"),
        pytest.param([], False, id="no call"),
    ],
)
def test_a_turn(replies, right):
    assert play(conversation([ADD, COUNT]), scripted(*replies)[0]) == [right]


def test_a_turn_follows_the_true_history_and_state():
    respond, prompts = scripted([("add", {"coins": 9}), COUNT], [], [COUNT])
    assert play(conversation([ADD], [COUNT]), respond) == [False, True]
    assert prompts[-1] == ["Go on.", "", "added", "Go on.", "", '{"coins": 2}']


def test_each_side_starts_from_the_same_state():
    shared = conversation([ADD])
    play(shared, scripted([ADD])[0])
    assert shared.start.call(*COUNT) == '{"coins": 0}'


def test_a_model_that_keeps_calling_is_stopped():
    respond, prompts = scripted(*[[COUNT]] * 20)
    play(conversation([COUNT]), respond)
    assert len(prompts) == 1 + SPARE_REPLIES
