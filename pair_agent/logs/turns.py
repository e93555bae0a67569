"""Describe a store's recorded turns: what they cost, what PAIR changed, and why."""

from collections import Counter, deque
from pathlib import Path

from pair_agent.errors import PairError
from pair_agent.logs.store import RecordedTurn, read_recorded, read_turns
from pair_agent.logs.values import printable, shown

_SHOWN_CHARACTERS = 300


def describe_turns(store: Path, most: int) -> str:
    """Count the turns by mode and by reason, and show the latest `most` in which the first sample lost."""
    modes: Counter[str] = Counter()
    reasons: Counter[str] = Counter()
    changed: deque[RecordedTurn] = deque(maxlen=most)
    changes = 0
    for turn in read_turns(store):
        modes[turn.report["mode"]] += 1
        if "details" in turn.report and "reason" in turn.report:
            reasons[turn.report["reason"]] += 1
            if turn.report.get("chosen") != 0:
                changes += 1
                changed.append(turn)
    lines = [f"{modes.total():,} turns" + _counted(modes), f"{reasons.total():,} were scored" + _counted(reasons)]
    if reasons:
        lines.append(
            f"In {changes:,} of those ({changes / reasons.total():.0%}), PAIR chose another than the first sample."
        )

    names = {turn.conversation for turn in changed}
    messages = {row.dialogue.id: row.dialogue.messages for row in read_recorded(store) if row.dialogue.id in names}
    for turn in changed:
        lines += ["", f"{printable(turn.conversation)}, message {turn.position + 1}"]
        before = messages.get(turn.conversation, ())[: turn.position][-1:]
        lines += [f"  {message.role}: {_short(message.text)}" for message in before]
        lines += _describe_turn(turn)
    return "\n".join(lines)


def describe_conversation(store: Path, name: str) -> str:
    """Show a conversation, with the candidates of each reply."""
    recorded = next((row for row in read_recorded(store) if row.dialogue.id == name), None)
    if recorded is None:
        raise PairError(f"{store} holds no conversation {shown(name)}.")
    turns = {turn.position: turn for turn in read_turns(store) if turn.conversation == name}
    outcome = "unknown" if recorded.dialogue.outcome is None else f"{recorded.dialogue.outcome:g}"
    lines = [f"{printable(name)}: arm {recorded.arm}, outcome {outcome}"]
    for position, message in enumerate(recorded.dialogue.messages):
        lines.append(f"{message.role}: {_short(message.text)}")
        lines += _describe_turn(turns[position]) if position in turns else []
    return "\n".join(lines)


def costs_by_conversation(store: Path) -> dict[str, dict[str, float]]:
    """Return each proxied conversation's tokens, and its samples and seconds for an average turn."""
    totals: dict[str, Counter[str]] = {}
    for turn in read_turns(store):
        if "reply_seconds" in turn.report:
            names = ("samples", "input_tokens", "output_tokens", "first_token_seconds", "reply_seconds")
            total = totals.setdefault(turn.conversation, Counter())
            total.update({name: turn.report[name] for name in names if name in turn.report})
            total.update(turns=1, counted_turns=int("output_tokens" in turn.report))
    costs = {}
    for name, total in totals.items():
        costs[name] = {"samples_per_turn": total["samples"] / total["turns"]}
        costs[name] |= {key: total[key] / total["turns"] for key in ("first_token_seconds", "reply_seconds")}
        if total["counted_turns"] == total["turns"]:  # a part of the tokens must not pass for all of them
            costs[name] |= {key: total[key] for key in ("input_tokens", "output_tokens")}
    return costs


def _describe_turn(turn: RecordedTurn) -> list[str]:
    report = turn.report
    lines = ["  " + ", ".join(f"{key} {report[key]}" for key in ("mode", "reason", "model") if key in report)]
    for index, details in enumerate(report.get("details", ())):
        facts = report["candidates"][index] if "candidates" in report else {}
        tags = ["chosen"] if index == report.get("chosen") else []
        tags += [f"drawn {facts['samples']} times"] if facts.get("samples", 1) > 1 else []
        tags += [facts["defect"]] if "defect" in facts else []
        tags += ["vetoed"] if facts.get("vetoed") or details.get("vetoed") else []
        score = f"{details['score']:+.2f}" if details else "?"
        text = _short(turn.candidates[index]) if turn.candidates else "(erased)"
        lines.append(f"  {score:>8}  {text}" + (f"  [{', '.join(tags)}]" if tags else ""))
    return lines


def _counted(counts: Counter[str]) -> str:
    return ": " + ", ".join(f"{count:,} {name}" for name, count in counts.most_common()) if counts else ""


def _short(text: str) -> str:
    line = " ".join(text.split())
    return printable(line if len(line) <= _SHOWN_CHARACTERS else line[:_SHOWN_CHARACTERS] + "...")
