import json
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
@pytest.mark.parametrize("form", ["wheel", "git"])
def test_an_install_outside_the_checkout_trains_reranks_and_names_a_missing_extra(tmp_path, form):
    """Both forms install the last commit."""

    def run(program, *arguments, status=0):
        done = subprocess.run([program, *map(str, arguments)], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == status, done.stderr[-3000:]
        return done.stdout + done.stderr

    package, scripts = f"git+{ROOT.as_uri()}", tmp_path / "venv/bin"
    if form == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", package)
        (package,) = tmp_path.glob("*.whl")
    venv.create(scripts.parent, with_pip=True)
    run(scripts / "pip", "install", "--no-compile", "-c", ROOT / "constraints.txt", package)
    assert list(scripts.parent.glob("lib/*/site-packages/pair_agent/py.typed"))

    pair = scripts / "pair"
    run(pair, "demo", "--dialogues", 60, "--customers", 10)
    run(pair, "train", ROOT / "data/samples/logs.jsonl", "-o", "model", "--encoder-layers", 1, "--epochs", 2)
    run(pair, "rerank", "model", ROOT / "data/samples/candidates.jsonl", "-o", "out.jsonl")
    assert [len(json.loads(row)["scores"]) > 1 for row in (tmp_path / "out.jsonl").open()] == [True, True]
    assert 'pip install "gradio>=' in run(pair, "chat", "model", "--port", 0, status=1)
    assert 'pip install ".[finetune]"' in run(pair, "sft", "logs.jsonl", "-o", "sft", status=1)


def test_the_lowest_versions_that_are_tested_are_the_lower_bounds():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needed = map(Requirement, project["dependencies"] + project["optional-dependencies"]["finetune"])
    bounds = {each.name: Version(rule.version) for each in needed for rule in each.specifier if rule.operator == ">="}
    pins = [line.split("==") for line in (ROOT / "constraints-lowest.txt").read_text().splitlines()[1:]]
    assert {name: Version(version) for name, version in pins} == bounds
