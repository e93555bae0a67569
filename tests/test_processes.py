"""Two real CPU processes, started by `accelerate launch`."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from pair_agent import PairError, Reranker, TrainConfig, train
from pair_agent.processes import Processes

ROOT = Path(__file__).parents[1]
COMMANDS = """
import json, os, sys, traceback
from pair_agent.cli.main import main
from pair_agent.reward.encoder import TextEncoder

encoded, vectors, results = [], TextEncoder.vectors, []


def counted(self, texts):
    if not any("evaluate" in frame.filename for frame in traceback.extract_stack()):  # one process writes the report
        encoded.extend(texts)
    return vectors(self, texts)


TextEncoder.vectors = counted
for command in json.loads(sys.argv[1]):
    sys.argv[1:] = command
    try:
        main()
    except SystemExit as stop:
        results.append({"status": stop.code or 0, "encoded": len(encoded)})
        encoded.clear()
with open(f"rank{os.environ['RANK']}.json", "w") as file:
    json.dump(results, file)
"""


@pytest.fixture(scope="module")
def launched(tmp_path_factory, desk, quick):
    """One launch runs all the commands, as each start costs seconds."""
    folder, logs = tmp_path_factory.mktemp("launched"), desk(401)
    logs[0]["messages"] = logs[0]["messages"][:-1] * 30
    rows = [
        {"n": n, "messages": log["messages"][:3], "candidates": ["Where to?", f"{n}?"]}
        for n, log in enumerate(logs[:201] * 3)
    ]
    for name, records in (("logs", logs), ("rows", rows), ("bad", [*rows[:300], {"messages": []}])):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    quick(epochs=6, cache_dir=folder / "cache").save(folder / "recipe.yaml")
    (folder / "commands.py").write_text(COMMANDS)
    commands = [
        "train logs.jsonl -o two --config recipe.yaml",
        "train logs.jsonl -o two --config recipe.yaml",
        "rerank two rows.jsonl -o out.jsonl",
        "rerank two bad.jsonl -o none.jsonl",
    ]
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--main_process_port", port, "--config_file"]
    launch += [ROOT / "recipes/accelerate/two_cpus.yaml", "commands.py", json.dumps([c.split() for c in commands])]
    run = subprocess.run(
        launch, cwd=folder, env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True, text=True, timeout=300
    )
    assert run.returncode == 0, run.stderr
    return folder, [json.loads((folder / f"rank{rank}.json").read_text()) for rank in (0, 1)], run


def test_two_processes_share_the_encoding_and_one_speaks(launched):
    _, (first, second), run = launched
    assert first[0]["status"] == second[0]["status"] == 0
    assert abs(first[0]["encoded"] - second[0]["encoded"]) <= 2 < first[0]["encoded"]
    assert run.stderr.count(f"Encoded {first[0]['encoded'] + second[0]['encoded']:,} distinct") == 1
    assert run.stdout.count("Saved the model") == 1


def test_two_processes_learn_what_one_does(launched):
    folder = launched[0]
    rows = [json.loads(line) for line in (folder / "rows.jsonl").read_text().splitlines()[:40]]
    train(folder / "logs.jsonl", folder / "twin", TrainConfig.load(folder / "recipe.yaml", accumulate=2))
    two, twin = (
        Reranker.load(folder / name).score_many((r["messages"], r["candidates"]) for r in rows)
        for name in ("two", "twin")
    )
    assert np.abs(np.subtract(two, twin)).max() < 0.03 * np.std(twin)
    plain = train(folder / "logs.jsonl", folder / "one", TrainConfig.load(folder / "recipe.yaml"))
    assert json.loads((folder / "two" / "training.json").read_text())["selection"] > plain.selection - 0.05 > 0.15


def test_rows_come_out_once_each_and_in_order(launched):
    folder, (first, second), _ = launched
    rows = [json.loads(line) for line in (folder / "out.jsonl").read_text().splitlines()]
    assert [row["n"] for row in rows] == list(range(603))
    alone = Reranker.load(folder / "two").score_many((row["messages"], row["candidates"]) for row in rows)
    assert np.abs(np.subtract([row["scores"] for row in rows], alone)).max() < 0.03 * np.std(alone)
    assert min(first[2]["encoded"], second[2]["encoded"]) > 250


def test_what_one_process_refuses_ends_both_with_its_message(launched):
    folder, results, _ = launched
    for result in results:
        assert "already holds a PAIR model" in result[1]["status"]
        assert '301: no "candidates"' in result[3]["status"]
    assert not (folder / "none.jsonl").exists()


def test_a_pipe_for_several_processes_and_an_unknown_device_are_refused():
    with pytest.raises(PairError, match="pipe"):
        Processes(Processes.single("cpu").device, 0, 2).check_all_can_read(["-"])
    with pytest.raises(PairError, match="Cannot use the device 'gpu'"):
        Processes.single("gpu")
