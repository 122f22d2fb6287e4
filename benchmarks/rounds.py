"""What the rounds of every comparison share: their order, and when they agree."""

import statistics

ENOUGH = 3
TOLERANCE = 0.1


def in_turn(sides, number):
    """Return the sides, reversed on odd numbers so that a drift in speed favours none."""
    return list(sides)[:: -1 if number % 2 else 1]


def is_narrow(ratios):
    """Return whether the range is within `TOLERANCE` of the median."""
    return max(ratios) - min(ratios) <= TOLERANCE * statistics.median(ratios)


def agree(ratios):
    """Return whether any `ENOUGH` of the ratios have a narrow range."""
    ordered = sorted(ratios)
    return any(is_narrow(ordered[at : at + ENOUGH]) for at in range(len(ordered) - ENOUGH + 1))
