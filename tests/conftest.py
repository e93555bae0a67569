import sys

import pytest
import torch
from transformers import AutoTokenizer, BertConfig, BertModel

from pair_agent import Reranker, TrainConfig, train
from pair_agent.cli.main import main
from pair_agent.envs.agents import simulate
from pair_agent.envs.config import SimulateConfig
from pair_agent.logs.writing import to_record
from pair_agent.reward.defaults import ENGLISH


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PAIR_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def tiny_encoder(tmp_path_factory):
    """A real BERT with random weights, for tests that do not need it to know any language."""
    folder, tokenizer = tmp_path_factory.mktemp("tiny"), AutoTokenizer.from_pretrained(ENGLISH)
    torch.manual_seed(0)
    sizes = {"hidden_size": 48, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}
    backbone = BertModel(BertConfig(vocab_size=len(tokenizer), **sizes))
    torch.nn.init.normal_(backbone.embeddings.word_embeddings.weight)
    backbone.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session")
def quick(tiny_encoder):
    """Settings that train in a second or two."""
    settings = {"encoder": tiny_encoder, "epochs": 2, "width": 32, "meaning_check": False, "cross_validate": False}
    return lambda **changes: TrainConfig(**settings | changes)


@pytest.fixture(scope="session")
def desk():
    """Log records from the booking simulator."""
    return lambda dialogues, **settings: list(map(to_record, simulate(SimulateConfig(dialogues=dialogues, **settings))))


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory, desk):
    """A model that has really learned, with the default encoder. The meaning check would slow every test of it."""
    folder = tmp_path_factory.mktemp("trained") / "model"
    train(
        desk(700), folder, TrainConfig(encoder_layers=2, epochs=8, width=128, meaning_check=False, cross_validate=False)
    )
    return folder


@pytest.fixture(scope="session")
def reranker(model_folder):
    return Reranker.load(model_folder)


@pytest.fixture
def pair(monkeypatch, capsys):
    """Run the command in this process. Returns its exit status and all that it printed."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["pair", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        code, printed = stop.value.code, "".join(capsys.readouterr())
        return (1, printed + code) if isinstance(code, str) else (code or 0, printed)

    return run
