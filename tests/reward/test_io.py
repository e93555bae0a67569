import re
import resource
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from pair_agent import PairError, Reranker, train
from pair_agent.reward import train as training
from tests.reward.conftest import ASKED, REPLIES

WEIGHTS = ["pair.safetensors", "encoder/model.safetensors"]


@pytest.fixture(scope="module")
def new_model(tmp_path_factory, desk, quick):
    folder = tmp_path_factory.mktemp("new")
    train(desk(10), folder, quick(epochs=1))
    return folder


@pytest.fixture(params=["format_1", "format_2", "new"])
def folder(request, tmp_path, new_model):
    """A copy of a model of each format."""
    original = new_model if request.param == "new" else Path(__file__).with_name(request.param)
    return shutil.copytree(original, tmp_path / "model")


def test_a_model_without_its_tokenizer_is_refused(folder):
    (folder / "encoder" / "tokenizer.json").unlink()
    with pytest.raises(PairError, match=r"damaged: it has no encoder/tokenizer\.json"):
        Reranker.load(folder)


@pytest.mark.parametrize("weights", WEIGHTS)
def test_half_zeroed_weights_are_refused(folder, weights):
    whole = (folder / weights).read_bytes()
    (folder / weights).write_bytes(whole[: len(whole) // 2].ljust(len(whole), b"\0"))
    with pytest.raises(PairError, match="damaged"):
        Reranker.load(folder)


@pytest.mark.parametrize("weights", WEIGHTS)
def test_missing_weights_are_refused(folder, weights):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / weights).items()}
    del tensors[next(name for name in tensors if name.endswith(".weight"))]
    save_file(tensors, folder / weights)
    with pytest.raises(PairError, match=r"damaged|lacks"):
        Reranker.load(folder)


@pytest.mark.parametrize("name", [*WEIGHTS, "encoder/tokenizer.json", "encoder/config.json"])
def test_one_changed_bit_in_a_new_model_is_refused_by_the_files_name(tmp_path, new_model, name):
    folder = shutil.copytree(new_model, tmp_path / "model")
    content = bytearray((folder / name).read_bytes())
    content[len(content) // 2] ^= 1
    (folder / name).write_bytes(content)
    with pytest.raises(PairError, match=f"{name} is not as it was saved"):
        Reranker.load(folder)


def test_windows_line_endings_are_no_damage(tmp_path, new_model):
    folder = shutil.copytree(new_model, tmp_path / "model")
    for path in folder.rglob("*.json"):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert Reranker.load(folder).score(ASKED, REPLIES) == Reranker.load(new_model).score(ASKED, REPLIES)


def test_a_model_of_a_later_format_asks_for_an_upgrade(tmp_path):
    (tmp_path / "pair.json").write_text('{"format_version": 99}')
    with pytest.raises(PairError, match="Upgrade"):
        Reranker.load(tmp_path)


@pytest.mark.parametrize("room", [1000, 2_000_000])
def test_a_full_disk_in_the_final_save_names_the_output_and_keeps_the_old_model(
    tmp_path, new_model, desk, quick, monkeypatch, room
):
    folder = shutil.copytree(new_model, tmp_path / "model")
    limits, save = resource.getrlimit(resource.RLIMIT_FSIZE), training._save

    def save_without_room(*arguments):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            save(*arguments)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    monkeypatch.setattr(training, "_save", save_without_room)
    with pytest.raises(PairError, match=f"Cannot write {re.escape(str(folder))}: .*Free some space"):
        train(desk(10), folder, quick(epochs=1, seed=1, overwrite=True))
    assert Reranker.load(folder).score(ASKED, REPLIES) == Reranker.load(new_model).score(ASKED, REPLIES)
