import gzip
import json
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from pair_agent import PairError, Reranker, train
from pair_agent.rerank import jobs
from pair_agent.rerank.jobs import journal_for, rerank_file


@pytest.fixture(scope="module")
def models(tmp_path_factory, desk, quick):
    folders = [tmp_path_factory.mktemp("model") for _ in range(2)]
    for seed, folder in enumerate(folders):
        train(desk(30), folder, quick(epochs=1, seed=seed))
    return folders


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(jobs, "_BLOCK_ROWS", 4)


def write_rows(path, count, last=""):
    rows = (
        {"n": n, "messages": [{"role": "user", "content": f"{n}"}], "candidates": ["a", f"b {n}"]} for n in range(count)
    )
    path.write_text("".join(json.dumps(row) + "\n" for row in rows) + last)
    return path


def stopped_job(folder, model, name="out.jsonl"):
    """Sixty rows are scored before a bad one. Returns the mended input, and the output."""
    with pytest.raises(PairError, match="line 61"):
        rerank_file(Reranker.load(model), write_rows(folder / "in.jsonl", 60, "{}\n"), folder / name)
    return write_rows(folder / "in.jsonl", 62), folder / name


def test_a_stopped_job_scores_only_what_is_left_and_equals_an_unbroken_one(tmp_path, models, small_blocks):
    rows, output = stopped_job(tmp_path, models[0], "out.jsonl.gz")
    assert not output.exists()
    assert rerank_file(reranker := Reranker.load(models[0]), rows, output, details=True) == 62
    assert reranker.cache.encoded == 5
    assert sorted(tmp_path.iterdir()) == [rows, output]
    rerank_file(Reranker.load(models[0]), rows, tmp_path / "whole.jsonl", details=True)
    resumed, whole = (
        gzip.decompress(output.read_bytes()).splitlines(),
        (tmp_path / "whole.jsonl").read_bytes().splitlines(),
    )
    assert resumed[:60] == whole[:60]
    assert [json.loads(line)["n"] for line in resumed] == list(range(62))


@pytest.mark.parametrize(
    ("model", "edit", "resume", "encoded"), [(1, "", True, 125), (0, "", False, 125), (0, "c", True, 13)]
)
def test_scores_of_another_model_or_other_rows_are_never_used(
    tmp_path, models, small_blocks, model, edit, resume, encoded
):
    rows, output = stopped_job(tmp_path, models[0])
    rows.write_text(rows.read_text().replace('"b 30"', f'"b 30{edit}"'))
    rerank_file(reranker := Reranker.load(models[model]), rows, output, resume=resume)
    assert reranker.cache.encoded == encoded


def test_details_of_an_earlier_model_are_replaced_and_a_users_own_are_kept(tmp_path, models):
    rows = write_rows(tmp_path / "in.jsonl", 1)
    own = json.loads(rows.read_text()) | {"details": [{"score": 1}]}
    rerank_file(Reranker.load(models[0]), rows, rows, details=True)
    rows.write_text(rows.read_text() + json.dumps(own))
    rerank_file(Reranker.load(models[1]), rows, rows)
    ours, theirs = map(json.loads, rows.read_text().splitlines())
    assert [details["score"] for details in ours["details"]] == ours["scores"]
    assert theirs["details"] == own["details"]


def test_a_second_job_on_one_output_is_refused_and_harms_the_first_in_nothing(tmp_path, models):
    with journal_for(tmp_path / "out.jsonl", True) as journal:
        (journal.folder / "draft").mkdir()
        with pytest.raises(PairError, match="Another process"):
            rerank_file(Reranker.load(models[0]), write_rows(tmp_path / "in.jsonl", 1), tmp_path / "out.jsonl")
        assert (journal.folder / "draft").is_dir()


@pytest.mark.parametrize("room", [100, 30_000])
def test_a_write_that_the_disk_refuses_is_a_clear_error_and_harms_no_earlier_output(tmp_path, models, room):
    rows, reranker = write_rows(tmp_path / "in.jsonl", 600), Reranker.load(models[0])
    (output := tmp_path / "out.jsonl").write_text("earlier")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(PairError, match=r"Cannot write .*out\.jsonl"):
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
            rerank_file(reranker, rows, output)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert output.read_text() == "earlier"
    assert rerank_file(reranker, rows, output) == 600


@pytest.mark.slow
def test_after_kill_9_the_same_command_gives_each_row_once(tmp_path, models):
    rows, output = write_rows(tmp_path / "in.jsonl", 30_000), tmp_path / "out.jsonl"
    command = [Path(sys.executable).with_name("pair"), "rerank", models[0], rows, "-o", output]
    with subprocess.Popen(command) as job:
        while job.poll() is None and sum(path.stat().st_size for path in tmp_path.glob(".*/*/out.jsonl")) < 300_000:
            time.sleep(0.02)
        job.kill()
    assert job.returncode == -signal.SIGKILL and not output.exists()
    assert "scored already" in subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert [json.loads(line)["n"] for line in output.read_bytes().splitlines()] == list(range(30_000))
    assert sorted(tmp_path.iterdir()) == [rows, output]
