"""What a fallible judge's labels add to simulated logs that have no outcomes.

python -m benchmarks.label_gain [--labelled 100 300 1000] [--wrong 0.2] [--seeds 1] [--train NAME=VALUE ...]

The judge is a local server that knows the simulator's rules. It gives the wrong outcome, and for each turn a wrong
rating, with the chance --wrong. Its errors are independent, which a language model's are not.
"""

import argparse
import json
import random
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from benchmarks.eval_ratings import rated_logs
from benchmarks.eval_settings import parse
from pair_agent import Reranker, TrainConfig, load_logs, train
from pair_agent.dialogue import Dialogue, turn_keys
from pair_agent.envs.agents import customers, first_sample, oracle_choice, play, reranked_by
from pair_agent.envs.config import SimulateConfig
from pair_agent.evaluate.config import LabelConfig
from pair_agent.evaluate.label import label
from pair_agent.logs.ratings import BEST, WORST, row_id

Respond = Callable[[dict[str, Any]], tuple[int, Any]]


@contextmanager
def serving(respond: Respond) -> Iterator[str]:
    """Serve chat completions on this machine, and yield the URL. `respond` gives a request's status and JSON."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            request = json.loads(self.rfile.read(int(self.headers["content-length"])))
            status, body = respond(request | {"authorization": self.headers["authorization"]})
            self.send_response(status)
            self.send_header("content-type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_: Any) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()


def conversation_in(request: dict[str, Any]) -> list[dict[str, Any]]:
    return json.JSONDecoder().raw_decode(request["messages"][1]["content"])[0]


def completion(text: Any, **more: Any) -> tuple[int, Any]:
    return 200, {"choices": [{"message": {"role": "assistant", "content": text}}], **more}


def simulated_judge(dialogues: list[Dialogue], ratings: dict[str, int], wrong: float, seed: int = 0) -> Respond:
    by_text = {tuple(message.text for message in dialogue.messages): dialogue for dialogue in dialogues}

    def respond(request: dict[str, Any]) -> tuple[int, Any]:
        dialogue = by_text[tuple(message["text"] for message in conversation_in(request))]
        rng = random.Random(f"judge {seed} {dialogue.id}")
        succeeded = bool(dialogue.outcome) != (rng.random() < wrong)
        turns = []
        for number, (_, key) in enumerate(turn_keys(dialogue), 1):
            rating = ratings[row_id(key)]
            if rng.random() < wrong:
                rating = rng.choice([other for other in range(WORST, BEST + 1) if other != rating])
            turns.append({"turn": number, "reason": "By the rules.", "rating": rating})
        outcome = "success" if succeeded else "failure"
        return completion(json.dumps({"turns": turns, "reason": "By the rules.", "outcome": outcome}))

    return respond


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--agent", choices=["random", "flawed"], default="random")
    parser.add_argument("--dialogues", type=int, default=1000)
    parser.add_argument("--labelled", type=int, nargs="+", default=[100, 300, 1000])
    parser.add_argument("--wrong", type=float, default=0.2)
    parser.add_argument("--customers", type=int, default=300)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--first-seed", type=int, default=100)
    args, settings = parse(parser)

    for seed in range(args.first_seed, args.first_seed + args.seeds):
        dialogues, ratings = rated_logs(SimulateConfig(dialogues=args.dialogues, agent=args.agent, seed=seed))
        logs = load_logs([replace(dialogue, outcome=None) for dialogue in dialogues])
        choosers = {"first": first_sample, "oracle": oracle_choice}
        with (
            tempfile.TemporaryDirectory() as scratch,
            serving(simulated_judge(dialogues, ratings, args.wrong, seed)) as url,
        ):
            labels = Path(scratch) / "labels.jsonl"
            for count in [0, *sorted(args.labelled)]:
                if count:
                    label(logs, labels, LabelConfig(judge=url, llm="simulated", max_dialogues=count, budget=10**9))
                model = Path(scratch) / str(count)
                train(logs, model, TrainConfig(seed=seed, expert=not count, ratings=[labels] * bool(count), **settings))
                choosers[f"{count} labelled"] = reranked_by(Reranker.load(model))
        test = SimulateConfig(dialogues=args.customers, unseen=True, seed=seed + 1000)
        success = {name: play(list(customers(test)), args.agent, choose, 5) for name, choose in choosers.items()}
        print(json.dumps({"seed": seed} | success), flush=True)


if __name__ == "__main__":
    main()
