import gzip
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import yaml

from pair_agent import TrainConfig
from pair_agent.cli.main import COMMANDS
from pair_agent.demo import run_demo
from pair_agent.envs.config import DemoConfig
from pair_agent.logs.store import Store
from tests.test_runs import disk_with_room_for

ROOT = Path(__file__).parents[2]
ROW = {
    "messages": [{"role": "user", "content": "I need a hotel in Oslo."}],
    "candidates": ["Bye!", "For how many nights?"],
}


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def test_simulate_build_train_and_rerank_follow_each_other(tmp_path, pair, tiny_encoder):
    logs, triples, model = tmp_path / "logs.jsonl.gz", tmp_path / "triples.parquet", tmp_path / "model"
    (recipe := tmp_path / "recipe.yaml").write_text(yaml.safe_dump({"encoder": tiny_encoder, "epochs": 9, "width": 32}))
    assert pair("simulate", "-o", logs, "--dialogues", 40)[0] == 0
    assert pair("build", logs, "-o", triples, "--encoder", tiny_encoder, "--estimator", "fqe")[0] == 0
    assert pair("train", triples, "-o", model, "--config", recipe, "--epochs", 1)[0] == 0
    assert pair("rerank", model, write(tmp_path / "in.jsonl", [ROW]), "-o", tmp_path / "out.jsonl", "--details")[0] == 0
    [row] = read(tmp_path / "out.jsonl")
    assert [details["score"] for details in row["details"]] == row["scores"]
    saved = TrainConfig.load(model / "settings.yaml")
    given = TrainConfig(encoder=tiny_encoder, epochs=1, width=32).model_dump(exclude_none=True)
    assert saved.model_dump(include=set(given)) == given
    assert "estimator: fqe" in (tmp_path / "triples.parquet.settings.yaml").read_text()


def test_rows_come_back_in_order_with_their_fields(tmp_path, pair, model_folder):
    extra = {"big": 2**80, "zero": "007", "nested": {"é": [None, 1.5]}, "date": "2024-01-02"}
    rows = [ROW | extra | {"n": n, "candidates": ROW["candidates"][:: 1 if n % 2 else -1]} for n in range(600)]
    assert pair("rerank", model_folder, write(tmp_path / "in.jsonl", rows), "-o", tmp_path / "out.jsonl")[0] == 0
    for row, result in zip(rows, read(tmp_path / "out.jsonl"), strict=True):
        assert result == row | {"scores": result["scores"], "best": row["n"] % 2}


def test_a_fresh_process_without_network_gives_the_same_scores(model_folder, reranker, monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    command = [Path(sys.executable).with_name("pair"), "rerank", model_folder, "-"]
    printed = subprocess.run(command, input=json.dumps(ROW), capture_output=True, text=True, check=True).stdout
    assert json.loads(printed)["scores"] == pytest.approx(reranker.score(**ROW), abs=0.01)


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ('{"messages": [', "JSON"),
        ('{"messages": []}', "candidates"),
        (json.dumps(ROW | {"candidates": []}), "no candidates"),
    ],
)
def test_a_bad_row_names_file_line_and_cause_and_spoils_no_output(tmp_path, pair, model_folder, bad, cause):
    (rows := tmp_path / "in.jsonl").write_text((json.dumps(ROW) + "\n") * 300 + bad + "\n")
    (output := tmp_path / "out.jsonl").write_text("earlier")
    status, printed = pair("rerank", model_folder, rows, "-o", output, "--overwrite")
    assert status == 1
    assert "in.jsonl, line 301" in printed
    assert cause in printed
    assert output.read_text() == "earlier"
    assert sorted(tmp_path.iterdir()) == [rows, output]


@pytest.mark.parametrize(("command", "output"), [("build", "triples.jsonl"), ("train", "model")])
def test_a_bad_log_record_leaves_no_output(tmp_path, pair, desk, command, output):
    logs = write(tmp_path / "logs.jsonl", [*desk(3), {"reward": 1, "messages": [{"role": "user"}, 5]}])
    status, printed = pair(command, logs, "-o", tmp_path / output)
    assert status == 1
    assert "logs.jsonl, line 4" in printed
    assert list(tmp_path.iterdir()) == [logs]


def test_an_output_never_replaces_the_logs(tmp_path, pair, desk):
    logs = write(tmp_path / "logs.jsonl", desk(3))
    for source in (logs, tmp_path, tmp_path / "*.jsonl"):
        assert "would replace the input" in pair("build", source, "-o", logs)[1]
    assert read(logs) == desk(3)


@pytest.mark.parametrize(
    ("command", "name"),
    [("simulate", "a.jsonl.gz"), ("build", "a.jsonl"), ("build", "a.parquet"), ("rerank", "a.jsonl")],
)
def test_a_command_replaces_its_own_output_and_no_other_file_unasked(
    tmp_path, pair, desk, tiny_encoder, model_folder, command, name
):
    arguments = {
        "simulate": ["--dialogues", 3],
        "build": [write(tmp_path / "logs.jsonl", desk(3)), "--encoder", tiny_encoder, "--expert"],
        "rerank": [model_folder, write(tmp_path / "in.jsonl", [ROW])],
    }[command]
    output = tmp_path / name
    assert [pair(command, *arguments, "-o", output)[0] for _ in range(2)] == [0, 0]
    pack = gzip.compress if name.endswith(".gz") else bytes
    real_logs = pack(json.dumps(desk(1)[0] | {"id": "ticket-7"}).encode() + b"\n")
    store = Store(tmp_path / "recorded.db").path.read_bytes()
    for foreign in (real_logs, output.read_bytes() + real_logs, store, b"\xff notes"):
        output.write_bytes(foreign)
        status, printed = pair(command, *arguments, "-o", output)
        assert status == 1 and "--overwrite" in printed
        assert output.read_bytes() == foreign
    assert pair(command, *arguments, "-o", output, "--overwrite")[0] == 0
    assert output.read_bytes() != foreign


def test_the_list_of_skipped_records_never_replaces_logs(tmp_path, pair, desk):
    logs = write(tmp_path / "logs.jsonl", [*desk(3), {"messages": [5]}])
    other = write(tmp_path / "other.jsonl", desk(2))
    status, printed = pair("build", logs, "-o", tmp_path / "t.jsonl", "--skip-bad", "--skipped-file", other)
    assert status == 1 and "skipped records" in printed
    assert read(other) == desk(2)


@pytest.mark.parametrize("flags", [[], ["--skip-bad"]])
def test_a_full_temporary_folder_is_named_and_is_no_bad_record(tmp_path, pair, desk, flags):
    logs = write(tmp_path / "logs.jsonl", desk(2000))
    with disk_with_room_for(1_000_000):
        status, printed = pair("train", logs, "-o", tmp_path / "model", *flags)
    assert status == 1
    assert f"Error: Cannot write {tempfile.gettempdir()}" in printed
    assert "TMPDIR" in printed and "skip-bad" not in printed


@pytest.mark.parametrize(
    ("recipe", "cause"), [("epoch: 3", "no setting 'epoch'"), ("gamma: 7", "--gamma 7"), ("- a", "name: value")]
)
def test_a_bad_recipe_names_its_cause(tmp_path, pair, recipe, cause):
    (tmp_path / "recipe.yaml").write_text(recipe)
    status, printed = pair("train", "logs.jsonl", "-o", tmp_path / "model", "--config", tmp_path / "recipe.yaml")
    assert status == 1
    assert cause in printed


def test_help_imports_no_heavy_library():
    code = (
        "import sys; from pair_agent.cli.main import COMMANDS, _app; [_app([name]) for name in COMMANDS]; "
        "print({'torch', 'numpy', 'transformers', 'pyarrow'} & set(sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


def test_the_help_lists_each_command_and_each_has_its_own_options(pair):
    own_words = {"rerank": "--details", "grid": "show", "audit": "--turns", "forget": "--keep-days"}
    listing = pair("--help")[1]
    for name in COMMANDS:
        status, printed = pair(name, "--help")
        assert status == 0 and f" {name} " in listing
        assert own_words.get(name, "--config") in printed


def test_help_shows_the_common_settings_and_help_all_every_one(pair, monkeypatch):
    monkeypatch.setattr("typer.rich_utils.MAX_WIDTH", 200)
    short, full = (
        set(re.findall(r"^│[ *]+(--[\w-]+)", pair("train", flag)[1], re.MULTILINE)) for flag in ("--help", "--help-all")
    )
    assert {"--outcome-field", "--help-all"} <= short and len(short) < 20
    assert len(full) > len(TrainConfig.model_fields) and short < full


@pytest.mark.slow
def test_the_demo_shows_a_question_losing_its_worth_and_a_gain_in_success(tmp_path):
    demo = run_demo(DemoConfig(), tmp_path / "demo")
    without, ours, _ = demo.success.values()
    assert demo.after[0] < demo.before[0]
    assert ours > without + 0.25
    assert (tmp_path / "demo" / "model" / "pair.json").exists()


@pytest.mark.slow
def test_the_readme_takes_a_newcomer_from_logs_to_better_replies(tmp_path, pair, monkeypatch, capsys):
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    (tmp_path / "data").symlink_to(ROOT / "data")
    monkeypatch.chdir(tmp_path)
    for command in re.findall(r"^pair (.*)", readme, re.MULTILINE):
        assert pair(*command.split())[0] == 0
    assert [row["best"] for row in read(tmp_path / "runs" / "ranked.jsonl")] == [1, 2]
    report = json.loads((tmp_path / "runs" / "report" / "report.json").read_text())
    assert report["outcome_signal"] and report["recommendation"] == "test"
    exec(re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1])
    redundant, useful = json.loads(capsys.readouterr().out)
    assert useful > redundant
