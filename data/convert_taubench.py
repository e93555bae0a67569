"""Convert tau-bench's recorded episodes to logs. Trials of one task form a group; the gold actions stay behind."""

from collections.abc import Iterator
from pathlib import Path

from data.convert import Record, find_files, read_json, run

KEPT = ("role", "content", "tool_calls", "tool_call_id", "name")


def records(folder: str | Path) -> Iterator[Record]:
    for path in find_files(folder, "historical_trajectories/*.json", "*.json.gz", "*.json"):
        name = path.name.removesuffix(".gz").removesuffix(".json")
        domain = name.rpartition("-")[2]  # files are named MODEL-DOMAIN, and each domain numbers its tasks from 0
        for episode in read_json(path):
            yield {
                "id": f"{name}-{episode['task_id']}-{episode['trial']}",
                "group": f"{domain}-{episode['task_id']}",
                "reward": episode["reward"],
                "messages": [{key: message[key] for key in KEPT if key in message} for message in episode["traj"]],
            }


if __name__ == "__main__":
    run(records, __doc__)
