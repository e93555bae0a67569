"""What `pair inspect` shows of logs, as data and as text, and what `pair audit` shows of a store."""

import re
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pair_agent.dialogue import Dialogue, failed_calls, render_message
from pair_agent.errors import PairError
from pair_agent.logs.corpus import SPLITS, Logs
from pair_agent.logs.load import read_logs, why_empty
from pair_agent.logs.options import DEFAULTS, LogOptions
from pair_agent.logs.records import REPEATED_ROWS, Origin, ReadReport, is_damage
from pair_agent.logs.store import RecordedTurn, read_recorded, read_turns
from pair_agent.logs.values import grouped, printable, shown

Summary = dict[str, Any]
_FORMS = {
    "dialogue": "one record per dialogue",
    "message": "one row per message",
    "exchange": "one row per exchange",
    "call": "one record per model call",
    "triple": "triples",
    "outcome": "outcomes",
}
_KINDS_SHOWN, _EXAMPLES_SHOWN = 10, 3
_PARTICULARS = re.compile(r"""[\[{].*[\]}]|(?<!\w)'.*?'(?!\w)|".*?"|\(.*?\)|[\d,]+""")
_EXAMPLE_MESSAGES, _EXAMPLE_CHARACTERS = 40, 300


def summarise(sources: Any, options: LogOptions = DEFAULTS, example: str | None = None) -> Summary:
    """Read the logs to their end, past any bad record. `error` says what would stop another command."""
    report = ReadReport(options, keep_going=True)
    logs = read_logs(sources, options, report)
    summary: Summary = {"sources": _sources(report.origins), "records": report.records, "dialogues": len(logs or ())}
    error = None
    if logs is None:
        error = why_empty(report)
    else:
        summary |= _contents(logs)
        if example is None or example in logs.ids:
            summary["example"] = _example(logs[logs.ids.index(example) if example else 0])
        else:
            error = f"No dialogue has the id {example!r}."
    if report.bad and not options.skip_bad:
        all_damaged = all(is_damage(entry.reason) for entry in report.left_out if entry.bad)
        remedy = "unless you pass --skip-bad" if all_damaged else "until you follow the advice above"
        error = error or f"Bad records: {report.bad:,}. They stop a run {remedy}."
    left_out = [entry._asdict() for entry in report.left_out]
    summary["repeated_rows"] = report.counts[REPEATED_ROWS]
    return summary | {"notes": report.finish(), "left_out": left_out, "error": error}


def _sources(origins: list[Origin]) -> list[Summary]:
    """Sources that were read alike are shown once."""
    alike: dict[str, Summary] = {}
    for origin in origins:
        used = {part for name in origin.fields.values() for part in (*name.split(" + "), name.split(".")[0])}
        used |= {column for column in origin.columns if str(column).removeprefix("attributes.") in used}
        reading = {"container": origin.container, "forms": sorted(origin.forms), "fields": origin.fields}
        entry = alike.setdefault(repr(reading), {"names": [], **reading, "roles": {}, "unused_fields": []})
        entry["names"].append(origin.name)
        entry["roles"] |= origin.roles
        unused = [*entry["unused_fields"], *(str(name) for name in origin.columns if name and name not in used)]
        entry["unused_fields"] = list(dict.fromkeys(unused))[:50]
    return list(alike.values())


def _contents(logs: Logs) -> Summary:
    roles: Counter[str] = Counter()
    messages, actions, characters = [], [], []
    rewards = advantages = longest = calls = errors = 0
    for dialogue in logs:
        lengths = [len(message.text) for message in dialogue.messages]
        roles.update(message.role for message in dialogue.messages)
        messages.append(len(lengths))
        actions.append(len(dialogue.actions))
        characters.append(sum(lengths))
        longest = max(longest, *lengths)
        rewards += sum(message.reward is not None for message in dialogue.messages)
        advantages += sum(message.advantage is not None for message in dialogue.messages)
        for flags in failed_calls(dialogue.messages):
            calls += len(flags)
            errors += sum(flags)
    known = logs.outcomes[~np.isnan(logs.outcomes)]
    values, counts = np.unique(known, return_counts=True)
    return {
        "messages": dict(roles),
        "actions": sum(actions),
        "tool_calls": calls,
        "tool_errors": errors,
        "turn_rewards": rewards,
        "advantages": advantages,
        "outcomes": {
            "known": len(known),
            "unknown": len(logs) - len(known),
            "counts": {f"{v:g}": int(n) for v, n in zip(values, counts, strict=True)} if len(values) <= 11 else None,
            "spread": _spread(known) if len(known) else None,
        },
        "splits": {split: int((logs.splits == split).sum()) for split in SPLITS},
        "clusters": len(np.unique(logs.clusters)),
        "duplicates": len(logs) - len(np.unique(logs.digests)),
        "lengths": {"messages": _spread(messages), "actions": _spread(actions), "characters": _spread(characters)},
        "longest_message": longest,
    }


def _spread(values: Sequence[float] | np.ndarray) -> dict[str, float]:
    quantiles = np.quantile(values, [0, 0.5, 0.95, 1], method="nearest").tolist()
    return dict(zip(("min", "median", "95%", "max"), quantiles, strict=True))


def _example(dialogue: Dialogue) -> Summary:
    lines = [render_message(message) for message in dialogue.messages[:_EXAMPLE_MESSAGES]]
    lines = [line if len(line) <= _EXAMPLE_CHARACTERS else f"{line[:_EXAMPLE_CHARACTERS]} ..." for line in lines]
    return {"id": dialogue.id, "outcome": dialogue.outcome, "messages": lines, "length": len(dialogue.messages)}


def describe(summary: Summary) -> str:
    """Return the summary as text. Nothing from the logs can act on a terminal, or pass for a line of the report."""
    return "\n".join(printable(line).replace("\n", r"\n") for line in _lines(summary))


def _lines(summary: Summary) -> Iterator[str]:
    for source in summary["sources"]:
        first, *others = source["names"]
        forms = ", ".join([source["container"], *(_FORMS[form] for form in source["forms"])])
        yield f"{first}{f' and {len(others):,} more' if others else ''}: {forms}"
        rows = [*source["fields"].items()]
        rows.append(("roles", ", ".join(f"{label} = {role}" for label, role in source["roles"].items())))
        rows.append(("not used", ", ".join(source["unused_fields"])))
        yield from (f"  {purpose:<12}{value}" for purpose, value in rows if value)
    yield ""
    yield f"{'Dialogues':<14}{summary['dialogues']:,} from {summary['records']:,} records"
    if summary["dialogues"]:
        yield from (f"{title:<14}{value}" for title, value in _figures(summary))
    if example := summary.get("example"):
        outcome = "unknown" if example["outcome"] is None else f"{example['outcome']:g}"
        yield from ("", f"Dialogue {example['id']}, outcome {outcome}", *(f"  {m}" for m in example["messages"]))
        if more := example["length"] - len(example["messages"]):
            yield f"  ... and {more:,} more messages"
    yield from ("", f"{'Left out':<14}{len(summary['left_out']):,}")
    yield from _grouped_reasons(summary["left_out"])
    yield from (f"Note: {note}" for note in summary["notes"])


def _grouped_reasons(left_out: list[Summary]) -> Iterator[str]:
    """Show each kind of fault once, with its count and a few examples. Values and numbers do not make a kind."""
    kinds = grouped(left_out, lambda entry: _PARTICULARS.sub("", entry["reason"]))
    ranked = sorted(kinds.values(), key=len, reverse=True)
    for entries in ranked[:_KINDS_SHOWN]:
        if len(entries) > 1:
            yield f"  {len(entries):,} alike, such as:"
        distinct = list({entry["reason"]: entry for entry in reversed(entries)}.values())[::-1]
        examples = distinct if len(distinct) > 1 else entries
        indent = "    " if len(entries) > 1 else "  "
        yield from (f"{indent}{entry['where']}: {entry['reason']}" for entry in examples[:_EXAMPLES_SHOWN])
    if rest := sum(map(len, ranked[_KINDS_SHOWN:])):
        yield f"  ... and {rest:,} of other kinds, which --json lists"


def _figures(summary: Summary) -> Iterator[tuple[str, str]]:
    def pairs(figures: dict[str, float]) -> str:
        return ", ".join(f"{name} {value:,.10g}" for name, value in figures.items())

    outcomes = summary["outcomes"]
    yield "Messages", f"{sum(summary['messages'].values()):,}: {pairs(summary['messages'])}"
    extras = {"a reward of their own": summary["turn_rewards"], "an advantage": summary["advantages"]}
    yield "Actions", f"{summary['actions']:,}" + "".join(f", {n:,} with {what}" for what, n in extras.items() if n)
    if summary["tool_calls"]:
        yield "Tool calls", f"{summary['tool_calls']:,}, of which {summary['tool_errors']:,} failed"
    if outcomes["known"]:
        counts = (outcomes["counts"] or {}).items()
        balance = ", ".join(f"{value} in {n:,} ({n / outcomes['known']:.0%})" for value, n in counts)
        yield "Outcomes", f"{balance or pairs(outcomes['spread'])}; unknown in {outcomes['unknown']:,}"
    elif not any("triple" in source["forms"] for source in summary["sources"]):
        yield "Outcomes", "none. Pass --outcome-field or --outcome-file, or train with --expert"
    yield "Splits", f"{pairs(summary['splits'])}, from {summary['clusters']:,} clusters that each stay together"
    yield "Duplicates", f"{summary['duplicates']:,} repeat another dialogue's text exactly"
    if summary["repeated_rows"]:
        yield "", f"{summary['repeated_rows']:,} rows repeat another row, and were read once"
    for title, (unit, spread) in zip(("Lengths", "", ""), summary["lengths"].items(), strict=True):
        yield title, f"{unit} per dialogue: {pairs(spread)}"
    yield "", f"longest message: {summary['longest_message']:,} characters"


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
        share = changes / reasons.total()
        lines.append(f"In {changes:,} of those ({share:.0%}), PAIR chose another than the first sample.")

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
    return printable(line if len(line) <= _EXAMPLE_CHARACTERS else line[:_EXAMPLE_CHARACTERS] + "...")
