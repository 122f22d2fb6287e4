"""Bounds the depth of a graph of references."""

from collections.abc import Collection, Mapping


def longest_chain(references: Mapping[str, Collection[str]]) -> int:
    """Return an upper bound on the length of a path that visits no name twice.

    This is Tarjan's algorithm without recursion. A cycle counts with all of its members.
    """
    lengths: dict[str, int] = {}
    lowest: dict[str, int] = {}
    unplaced: list[str] = []
    walk = [("", iter(references), 0)]
    while True:
        name, targets, place = walk[-1]
        target = next(targets, None)
        if target is None and len(walk) == 1:
            return max(lengths.values(), default=0)
        if target is None:
            walk.pop()
            if lowest[name] < place:
                lowest[walk[-1][0]] = min(lowest[walk[-1][0]], lowest[name])
                continue
            cycle, unplaced[place:] = unplaced[place:], []
            beyond = (lengths.get(to, 0) for member in cycle for to in references.get(member, ()))
            lengths |= dict.fromkeys(cycle, len(cycle) + max(beyond, default=0))
        elif target not in lowest:
            lowest[target] = len(unplaced)
            walk.append((target, iter(references.get(target, ())), len(unplaced)))
            unplaced.append(target)
        elif target not in lengths:
            lowest[name] = min(lowest[name], lowest[target])
