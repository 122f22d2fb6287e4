"""The bound on a chain of references is never below the longest real one."""

from hypothesis import given
from hypothesis import strategies as st

from langchain_localllm._common.graphs import longest_chain

NAMES = st.sampled_from("abcdef")


def longest_walk(graph, name, passed=()):
    onward = (
        longest_walk(graph, to, (*passed, name))
        for to in graph.get(name, ())
        if to not in (*passed, name)
    )
    return 1 + max(onward, default=0)


@given(st.dictionaries(NAMES, st.sets(NAMES, max_size=3)))
def test_bound(graph):
    longest = max((longest_walk(graph, name) for name in graph), default=0)
    assert longest <= longest_chain(graph) <= 6
    if all(to > name for name in graph for to in graph[name]):  # Without cycles it is exact.
        assert longest_chain(graph) == longest
