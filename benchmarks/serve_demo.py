"""How much PAIR helps in the demo: python -m benchmarks.serve_demo

The demo's own language model, prompt and settings talk to simulated customers, whose keyword rules say whether a reply
moves the booking on: it asks for a new detail, or reads all four back correctly. Each turn compares PAIR's choice with
the first sample, and the conversation goes on with PAIR's.
"""

from collections import Counter

import typer

from pair_agent.agent.agent import Agent
from pair_agent.envs.agents import customers
from pair_agent.envs.config import SimulateConfig
from pair_agent.ui import desk
from pair_agent.ui.config import ChatConfig


def main(dialogues: int = 20, turns: int = 3, seed: int = 0, show: bool = False) -> None:
    config, counts = ChatConfig(seed=seed), Counter[str]()
    agent = Agent(desk.trained_model(), desk.script().generator(config), n=config.n, always_n=True)
    for booking in customers(SimulateConfig(dialogues=dialogues, domain="flights", unseen=True, seed=seed)):
        helped = False
        while not booking.done and booking.reactions.total() < turns:
            choice = agent.reply(booking.messages)
            useful = [booking.react(candidate.text) in ("answer", "accept") for candidate in choice.candidates]
            chosen = useful[choice.chosen or 0]
            counts.update(turns=1, first=useful[0], chosen=chosen, any=any(useful))
            helped |= chosen and not useful[0]
            if show:
                print(booking.messages[-1].text)
                print(f"  PAIR  {chosen:d} {choice.text}\n  first {useful[0]:d} {choice.candidates[0].text}")
            booking.step(choice.text)
        counts.update(helped=helped)
    for name, key in (("The first sample", "first"), ("PAIR's choice", "chosen"), (f"Any of the {config.n}", "any")):
        print(f"{name} moves the booking on in {counts[key]} of {counts['turns']} turns.")
    print(f"Within {turns} turns PAIR mends a useless first sample in {counts['helped']} of {dialogues} chats.")


if __name__ == "__main__":
    typer.run(main)
