"""Decide how many samples a reply is worth: one or two at first, and more only while there is doubt."""

from pair_agent.agent.choice import Selection, decide, is_known


def samples_wanted(selection: Selection, asked: int) -> int:
    """Return how many more samples to draw, given the number `asked` for so far. Each round doubles their number."""
    policy = selection.policy
    room = max(policy.config.n - asked, 0)
    if policy.only_vetoes:
        is_done = any(not candidate.vetoed for candidate in selection.candidates)
        return 0 if is_done else min(room, asked or 1)
    if policy.config.always_n:
        return room
    if not asked:
        # One sample cannot show whether the language model would rather act than talk.
        one_is_enough = policy.good_enough is not None and not selection.request.get("tools")
        return min(room, 1 if one_is_enough else 2)
    return 0 if _is_settled(selection) else min(room, asked)


def _is_settled(selection: Selection) -> bool:
    options = list(selection.options().values())
    if not options:
        return False
    leader = options[decide(options, selection.policy.margin)[0]]
    drawn = len(selection.samples)
    of_its_kind = sum(sample.kind == leader.kind for sample in selection.samples)
    if of_its_kind <= drawn / 2 or (leader.kind == "refusal" and drawn == 1):
        return False
    threshold = selection.policy.good_enough if is_known(leader) else None
    if threshold is not None and leader.details["score"] >= threshold:
        return True
    # More samples would most likely say the same again. A poor score calls for one more round to make sure.
    lead = leader.votes - (drawn - leader.votes)
    return lead >= (2 if threshold is None else 3)
