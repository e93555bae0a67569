import json
import subprocess
import sys

import pytest
from PIL import Image
from typer.testing import CliRunner

from pair_agent.cli.grid import grid as app
from pair_agent.errors import PairError


def grid(command, *arguments):
    result = CliRunner().invoke(app, [*command.split(), *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    grid("train --steps 40000 --size 6 --no-curriculum -o", folder)
    return folder


def test_training_logs_and_plots_its_metrics(folder):
    last = json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])
    assert {"success", "length", "entropy", "suite"} <= set(last)
    with Image.open(folder / "training.png") as plot:
        assert plot.width > 1000


def test_evaluation_is_seeded_and_heeds_its_flags(folder):
    first, again, other, empty = (
        json.loads(grid(f"eval --episodes 200 --json {flags}", folder))
        for flags in ("--seed 7", "--seed 7", "--seed 8", "--seed 7 --density 0")
    )
    assert first == again
    assert other["spl"] != first["spl"] < empty["spl"]
    assert 0.5 < first["spl"] < first["success"] <= 1
    assert f"SPL {first['spl']:.3f}" in grid("eval --episodes 200 --seed 7", folder)


def test_the_gif_has_a_frame_for_each_step(folder):
    steps = int(grid("show --density 0 --min-distance 5", folder).split("Reached the goal in ")[1].split()[0])
    with Image.open(folder / "episode.gif") as gif:
        assert gif.n_frames == steps + 1 > 5


def test_a_gif_replaces_an_earlier_episode_and_no_other_picture(folder, tmp_path):
    for _ in range(2):
        grid("show", folder, "-o", tmp_path / "episode.gif")
    Image.new("P", (4, 4)).save(tmp_path / "cat.gif")
    with pytest.raises(PairError, match="--overwrite"):
        grid("show", folder, "-o", tmp_path / "cat.gif")


@pytest.mark.parametrize(
    ("command", "message"), [("eval --controls reversed", "knows the controls normal"), ("show -o a.png", ".gif file")]
)
def test_a_request_that_the_run_cannot_meet_is_explained(folder, command, message):
    with pytest.raises(PairError, match=message):
        grid(command, folder)


def test_a_folder_without_a_run_is_explained(tmp_path):
    with pytest.raises(PairError, match="pair grid train"):
        grid("eval", tmp_path)


def test_help_needs_no_heavy_import():
    code = "import sys, pair_agent.cli.grid; print({'torch', 'numpy'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"
