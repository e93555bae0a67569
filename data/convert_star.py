"""Convert STAR to logs. A dialogue succeeded if its user answered yes to every question about the task."""

import json
import re
import tarfile
from collections.abc import Iterator
from pathlib import Path

from data.convert import Record, find_files, read_json, run

ROLES = {("User", "utter"): "user", ("Wizard", "utter"): "assistant", ("Wizard", "pick_suggestion"): "assistant"}
NOT_ABOUT_THE_TASK = re.compile(r"\b(enjoy|calm|rain)\b")


def records(folder: str | Path) -> Iterator[Record]:
    """Complete dialogues. Those with several tasks, or with no question about the task, have no outcome."""
    for dialogue in sorted(_dialogues(Path(folder)), key=lambda dialogue: dialogue["DialogueID"]):
        messages = [
            {"role": role, "content": event["Text"]}
            for event in dialogue["Events"]
            if (role := ROLES.get((event["Agent"], event["Action"])))
        ]
        if dialogue["CompletionLevel"] == "Complete" and messages:
            yield {"id": f"star-{dialogue['DialogueID']}", "reward": _outcome(dialogue), "messages": messages}


def _outcome(dialogue: Record) -> int | None:
    questions = dialogue.get("UserQuestionnaire") or []
    answers = [item["Answer"] for item in questions if not NOT_ABOUT_THE_TASK.search(item["Question"])]
    return int(all(answers)) if answers and not dialogue["Scenario"]["MultiTask"] else None


def _dialogues(folder: Path) -> Iterator[Record]:
    for path in find_files(folder, "dialogues/*.json", "dialogues.tar.xz", "[0-9]*.json"):
        if path.suffix == ".json":
            yield read_json(path)
            continue
        with tarfile.open(path) as archive:
            for member in archive:
                if member.name.endswith(".json") and (file := archive.extractfile(member)):
                    yield json.load(file)


if __name__ == "__main__":
    run(records, __doc__)
