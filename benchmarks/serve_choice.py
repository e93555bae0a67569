"""What the choice gains and what it costs, in the simulator: python -m benchmarks.serve_choice MODEL --agent flawed

MODEL has learned from that agent's logs. If it stored no held-out scores, they are taken from 100 new logs.
"""

from collections.abc import Sequence
from statistics import mean

import numpy as np
import typer

from pair_agent import Reranker
from pair_agent.agent.choice import Policy, Selection, good_enough_score, samples_wanted
from pair_agent.agent.config import AgentConfig
from pair_agent.envs.agents import Chooser, customers, first_sample, play, reranked_by, simulate
from pair_agent.envs.booking import Booking
from pair_agent.envs.config import AgentName, SimulateConfig
from pair_agent.rerank.reranker import Request

CEILING = 8


def policy_for(reranker: Reranker, agent: AgentName) -> Policy:
    policy = Policy.of(reranker, AgentConfig(n=CEILING))
    if policy.good_enough is not None:
        return policy
    logs = simulate(SimulateConfig(dialogues=100, agent=agent, seed=77))
    scores = reranker.score_many((log.messages[:at], [log.messages[at]]) for log in logs for at in log.actions)
    return policy._replace(good_enough=good_enough_score(np.quantile(scores, np.linspace(0, 1, 100)).tolist()))


def only_in_doubt(reranker: Reranker, policy: Policy, drawn: list[int]) -> Chooser:
    """Reveal each turn's samples round by round, as an `Agent` draws them, and note in `drawn` how many it took."""

    def choose(bookings: Sequence[Booking], rows: Sequence[list[str]]) -> list[int]:
        selections = [Selection(policy, booking.messages) for booking in bookings]
        while True:
            in_doubt = []
            for selection, texts in zip(selections, rows, strict=True):
                seen = len(selection.samples)
                if count := samples_wanted(selection, seen):
                    selection.add({"message": {"content": text}} for text in texts[seen : seen + count])
                    in_doubt.append(selection)
            if not in_doubt:
                break
            scored = reranker.details_many([Request(each.history, each.unscored) for each in in_doubt])
            for selection, details in zip(in_doubt, scored, strict=True):
                selection.set_details(details)
        drawn.extend(len(selection.samples) for selection in selections)
        choices = [selection.choose() for selection in selections]
        return [choice.candidates[choice.chosen or 0].samples[0] for choice in choices]

    return choose


def main(model: str, agent: AgentName = "flawed", people: int = 500, seed: int = 1200) -> None:
    reranker = Reranker.load(model)
    policy = policy_for(reranker, agent)

    def highest(bookings: Sequence[Booking], rows: Sequence[list[str]]) -> list[int]:
        scored = reranker.score_many(zip((booking.messages for booking in bookings), rows, strict=True))
        return [scores.index(max(scores)) for scores in scored]

    for unseen in (False, True):
        test, drawn = SimulateConfig(dialogues=people, unseen=unseen, seed=seed), list[int]()
        ways = {
            "first sample": (first_sample, 1),
            "highest score of 5": (highest, 5),
            "choice of 5": (reranked_by(reranker), 5),
            "choice of 8": (reranked_by(reranker), CEILING),
            "only in doubt": (only_in_doubt(reranker, policy, drawn), CEILING),
        }
        success = {name: play(list(customers(test)), agent, *way) for name, way in ways.items()}
        first = success["first sample"]
        share = (success["only in doubt"] - first) / (success["choice of 8"] - first)
        print("New phrasings:" if unseen else "The logs' phrasings:", *(f"{k} {v:.3f};" for k, v in success.items()))
        print(f"  {share:.0%} of the gain of 8, with {mean(drawn):.2f} samples a turn", flush=True)


if __name__ == "__main__":
    typer.run(main)
