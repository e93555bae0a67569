"""From samples to distinct candidates, and from their scores to the reply that goes out."""

from collections.abc import Sequence
from typing import NamedTuple

from pair_agent.agent.config import AgentConfig, Fallback
from pair_agent.agent.generator import Draw
from pair_agent.dialogue import Message
from pair_agent.logs.messages import parse_candidate
from pair_agent.logs.records import Record
from pair_agent.reward.scoring import Details

_MIN_FIT, _MAX_UNCERTAINTY = 0.1, 0.9


class Candidate(NamedTuple):
    message: Record
    text: str
    """Its content and tool calls, as PAIR read them."""
    samples: list[int]
    """Which of the samples drawn were this reply."""
    details: Details
    poor: bool


class Choice(NamedTuple):
    message: Record
    """The assistant message to send, and to append to the conversation."""
    candidates: list[Candidate]
    """In the order drawn, so the first is what would have gone out without PAIR."""
    chosen: int | None
    """The index of the candidate sent. None for the fallback reply."""
    fallback: Fallback | None
    """The fallback that was taken, if every candidate was poor."""
    usage: Record

    @property
    def text(self) -> str:
        return self.message.get("content") or ""

    @property
    def scores(self) -> list[float]:
        return [candidate.details.score for candidate in self.candidates]

    @property
    def hand_off(self) -> bool:
        """Whether a person should take over."""
        return self.fallback == "hand-off"


def distinct(draw: Draw) -> dict[Message, list[int]]:
    """Each different reply, with the samples that gave it. Calls that differ only in id or spacing are equal."""
    groups: dict[Message, list[int]] = {}
    for index, message in enumerate(draw.messages):
        groups.setdefault(parse_candidate({"content": None} | message | {"role": "assistant"}), []).append(index)
    return groups


def choose(draw: Draw, groups: dict[Message, list[int]], details: Sequence[Details], config: AgentConfig) -> Choice:
    """The best candidate that is not poor, or else the fallback. `details` has one entry for each of the `groups`."""
    messages = draw.messages
    candidates = [
        Candidate(messages[samples[0]], reply.text, samples, row, not reply.text or _is_poor(row, config))
        for (reply, samples), row in zip(groups.items(), details, strict=True)
    ]
    best = ranking(candidates)[0]
    if not candidates[best].poor:
        return Choice(candidates[best].message, candidates, best, None, draw.usage)
    if config.fallback_reply:
        fixed = {"role": "assistant", "content": config.fallback_reply}
        return Choice(fixed, candidates, None, config.fallback or "reply", draw.usage)
    allowed = [index for index, candidate in enumerate(candidates) if not candidate.details.get("vetoed")]
    if config.fallback == "hand-off" or not allowed:
        return Choice(candidates[best].message, candidates, best, "hand-off", draw.usage)
    return Choice(candidates[allowed[0]].message, candidates, allowed[0], "first", draw.usage)


def ranking(candidates: Sequence[Candidate]) -> list[int]:
    """Indices from best to worst. Of equals, the one drawn first comes first."""
    return sorted(range(len(candidates)), key=lambda index: (candidates[index].poor, -candidates[index].details.score))


def _is_poor(details: Details, config: AgentConfig) -> bool:
    fit, advantage, uncertainty = config.min_fit, config.min_advantage, config.max_uncertainty
    if (config.fallback or config.fallback_reply) and (fit, advantage, uncertainty) == (None, None, None):
        fit, uncertainty = _MIN_FIT, _MAX_UNCERTAINTY
    return (
        bool(details.get("vetoed"))
        or (fit is not None and details.fit < fit)
        or (advantage is not None and details.advantage < advantage)
        or (uncertainty is not None and details.uncertainty > uncertainty)
    )
