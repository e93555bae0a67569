"""Decide how many samples a reply is worth: one at first, and more only while there is doubt."""

import math

from pair_agent.agent.choice import Selection, decide, is_known


def samples_wanted(selection: Selection, asked: int) -> int:
    """Return how many more samples to draw, given the number `asked` for so far. Each round doubles their number.

    A model that stored no held-out scores cannot judge a lone sample, so it begins with two.
    """
    config = selection.policy.config
    room = max(config.n - asked, 0)
    if config.always_n:
        return room
    if not asked:
        return min(room, 2 if selection.policy.good_enough is None else 1)
    return 0 if _is_settled(selection) else min(room, asked)


def _is_settled(selection: Selection) -> bool:
    options = list(selection.options().values())
    if not options:
        return False
    leader = options[decide(options, selection.policy.margin)[0]]
    threshold = selection.policy.good_enough if is_known(leader) else None
    if selection.policy.good_enough == -math.inf or (threshold is not None and leader.details["score"] >= threshold):
        return True
    # More samples would most likely say the same again. A poor score calls for one more round to make sure.
    lead = leader.votes - (len(selection.samples) - leader.votes)
    return lead >= (2 if threshold is None else 3)
