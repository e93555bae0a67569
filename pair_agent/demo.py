"""The quick start, end to end, on the booking simulator."""

import tempfile
from pathlib import Path
from typing import NamedTuple

import orjson

from pair_agent.envs.agents import customers, first_sample, oracle_choice, play, reranked_by, write_logs
from pair_agent.envs.config import DemoConfig, SimulateConfig
from pair_agent.errors import PairError
from pair_agent.files import atomic, writing_scratch
from pair_agent.progress import say
from pair_agent.rerank.jobs import rerank_file
from pair_agent.rerank.reranker import Reranker
from pair_agent.reward.config import TrainConfig
from pair_agent.reward.train import train
from pair_agent.reward.triples import build_triples

QUESTION = "What date do you fly?"
_UNANSWERED = [{"role": "user", "content": "I need to book a flight. I'm flying to Oslo."}]
_ANSWERED = [
    *_UNANSWERED,
    {"role": "assistant", "content": "When would you like to travel?"},
    {"role": "user", "content": "On March 3."},
]
_CANDIDATES = [QUESTION, "Where are you flying to?", "How many people are flying?", "Glad I could help, bye!"]
_BEST_OF = 5


class Demo(NamedTuple):
    before: list[float]
    after: list[float]
    """The candidates' scores before and after the date is known. The first is the question about it."""
    success: dict[str, float]
    customers: int

    def describe(self) -> str:
        lines = ["", "The customer wants to fly to Oslo. Scores before and after they also give the date:", ""]
        lines.append(f"  {'':32}{'before':>8}{'after':>8}")
        lines += [
            f"  {row[0]:32}{row[1]:+8.2f}{row[2]:+8.2f}"
            for row in zip(_CANDIDATES, self.before, self.after, strict=True)
        ]
        lines += ["", f"Task success on {self.customers} simulated customers, in phrasings that no log had:", ""]
        lines += [f"  {name:32}{rate:8.0%}" for name, rate in self.success.items()]
        return "\n".join(lines)


def run_demo(config: DemoConfig, output: Path | None = None) -> Demo:
    """With `output`, a new folder keeps each step's file."""
    if output and output.exists():
        raise PairError(f"{output} exists. Choose a new folder.")
    with writing_scratch(), atomic(output) if output else tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        logs, triples, rows = folder / "logs.jsonl", folder / "triples.jsonl", folder / "rows.jsonl"
        settings = TrainConfig(seed=config.seed)

        say(f"1/4 Simulating {config.dialogues:,} dialogues of a booking agent that makes mistakes")
        write_logs(SimulateConfig(dialogues=config.dialogues, agent="flawed", seed=config.seed), logs)
        say("2/4 Building (prefix, action, advantage) triples")
        build_triples(logs, settings).write(triples)
        say("3/4 Training PAIR")
        say(train(logs, folder / "model", settings).describe())
        say("4/4 Reranking")
        reranker = Reranker.load(folder / "model")
        requests = [{"messages": messages, "candidates": _CANDIDATES} for messages in (_UNANSWERED, _ANSWERED)]
        rows.write_bytes(b"".join(orjson.dumps(request) + b"\n" for request in requests))
        rerank_file(reranker, rows, reranked := folder / "reranked.jsonl")
        before, after = (orjson.loads(line)["scores"] for line in reranked.read_bytes().splitlines())
        config.save(folder / "settings.yaml")

    test = SimulateConfig(dialogues=config.customers, unseen=True, seed=config.seed + 1)
    choosers = {
        "without reranking": first_sample,
        f"PAIR, best of {_BEST_OF}": reranked_by(reranker),
        f"an oracle, best of {_BEST_OF}": oracle_choice,
    }
    success = {name: play(list(customers(test)), "flawed", choose, _BEST_OF) for name, choose in choosers.items()}
    return Demo(before, after, success, config.customers)
