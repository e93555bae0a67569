"""How often `outcome_signal` is true on simulated logs whose outcomes do, or do not, depend on the replies.

python -m benchmarks.eval_signal shuffled --seeds 20 [--dialogues 1000] [--train NAME=VALUE ...]
"""

import argparse
import json
import random
import re
import tempfile
from dataclasses import asdict, replace

from benchmarks.eval_settings import parse
from pair_agent import TrainConfig, train
from pair_agent.dialogue import Dialogue, Message
from pair_agent.envs.agents import simulate
from pair_agent.envs.config import SimulateConfig
from pair_agent.evaluate.report import evaluate

CASES = ("real", "shuffled", "domain", "names", "farewell")
_FAREWELLS = [
    ("Sorry I couldn't do more. Is there anything else?", "That did not work out. Goodbye."),
    ("Glad I could help! Is there anything else?", "Your booking is complete. Enjoy the trip!"),
]


def with_outcomes(case: str, logs: list[Dialogue], seed: int) -> list[Dialogue]:
    """The simulator's dialogues, with outcomes that are:

    real: the simulator's; shuffled: another dialogue's; domain: 1 if the user's first message asks for a hotel;
    names: decided by a name or month in that message, which replies repeat; farewell: random, and told at the end.
    """
    outcomes = [dialogue.outcome for dialogue in logs]
    if case in ("shuffled", "farewell"):
        random.Random(seed).shuffle(outcomes)
    elif case == "domain":
        outcomes = [float(dialogue.id.startswith("hotels")) for dialogue in logs]
    elif case == "names":
        names = (re.findall(r"(?<=[a-z] )[A-Z][a-z]+", dialogue.messages[0].content)[:1] for dialogue in logs)
        outcomes = [float(random.Random(f"{seed} {name}").random() < 0.5) for name in names]
    logs = [replace(dialogue, outcome=outcome) for dialogue, outcome in zip(logs, outcomes, strict=True)]
    return list(map(_with_farewell, logs)) if case == "farewell" else logs


def _with_farewell(dialogue: Dialogue) -> Dialogue:
    offer, goodbye = _FAREWELLS[bool(dialogue.outcome)]
    ending = (Message("agent", offer), Message("user", "No."), Message("agent", goodbye))
    return replace(dialogue, messages=dialogue.messages + ending)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--dialogues", type=int, default=1000, help="to train on; as many new ones are evaluated")
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=100)
    args, settings = parse(parser)

    dialogues = list(simulate(SimulateConfig(dialogues=2 * args.dialogues, seed=100)))
    for seed in range(args.first_seed, args.first_seed + args.seeds):
        logs = with_outcomes(args.case, random.Random(seed).sample(dialogues, len(dialogues)), seed)
        with tempfile.TemporaryDirectory() as model:
            trust = train(logs[: args.dialogues], model, TrainConfig(seed=seed, **settings)).trust
            report = evaluate(model, logs)
        row = {"case": args.case, "seed": seed, "outcome_signal": report.outcome_signal, "trust": trust}
        row |= {"recommendation": report.recommendation, "kinds": len(report.failures.kinds) if report.failures else 0}
        row |= asdict(report.figures.beyond_prefix["pair"]) | {"closing_leak": report.diagnoses["closing_leak"].found}
        print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
