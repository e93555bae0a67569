"""Schema-Guided Dialogue with its service calls put back, as an agent with tools would have logged it."""

import json
from collections.abc import Collection, Iterator
from pathlib import Path

from data.convert import Record
from data.convert_sgd import ROLES, raw_dialogues

_STATUSES = {"NOTIFY_SUCCESS": "success", "NOTIFY_FAILURE": "unavailable"}


def records_with_calls(folder: Path, ids: Collection[str]) -> Iterator[Record]:
    for dialogue in raw_dialogues(folder):
        if dialogue["dialogue_id"] in ids:
            messages = []
            for turn in dialogue["turns"]:
                for frame in turn["frames"]:
                    if "service_call" in frame:
                        messages += _call_and_result(frame)
                messages.append({"role": ROLES[turn["speaker"]], "content": turn["utterance"]})
            yield {"id": dialogue["dialogue_id"], "messages": messages}


def _call_and_result(frame: Record) -> list[Record]:
    """The result is rebuilt from what the reply goes on to say, as the corpus's annotations give it."""
    call = {"name": frame["service_call"]["method"], "arguments": frame["service_call"]["parameters"]}
    result = {}
    for action in frame["actions"]:
        if action["act"] in _STATUSES:
            result["status"] = _STATUSES[action["act"]]
        elif action["values"]:
            result[action["slot"]] = ", ".join(action["values"])
    return [
        {"role": "assistant", "content": None, "tool_calls": [{"function": call}]},
        {"role": "tool", "content": json.dumps(result, sort_keys=True)},
    ]
