"""Convert InterCode's SQL episodes to logs. The outcome is the best reward reached; one question is a group.

Each step's true reward is kept as `step_reward`, which is read only with `--turn-reward-field step_reward`.
"""

from collections.abc import Iterator
from pathlib import Path

from data.convert import Record, find_files, read_json, run

MODELS = ("chat-bison-001", "gpt-3.5", "gpt-4", "text-davinci-003")


def records(folder: str | Path) -> Iterator[Record]:
    for path in find_files(folder, "ic_sql_multiturn_*_10_turns.json*"):
        if (model := path.name.split("_")[3]) not in MODELS:
            continue
        for episode in read_json(path).values():
            steps, messages = episode["turn_history"], [{"role": "user", "content": episode["query"]}]
            for turn, (action, reward) in enumerate(zip(steps["actions"], steps["rewards"], strict=True)):
                messages.append({"role": "assistant", "content": action, "step_reward": reward})
                if turn < len(steps["observations"]):  # a reply that the model's provider blocked has none
                    messages.append({"role": "tool", "content": steps["observations"][turn]})
            yield {
                "id": f"{model}-{episode['task_id']}",
                "group": f"question-{episode['task_id']}",
                "model": model,
                "reward": episode["summary"]["max_reward"],
                "messages": messages,
            }


if __name__ == "__main__":
    run(records, __doc__)
