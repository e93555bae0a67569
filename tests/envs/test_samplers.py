import json

import pytest

from pair_agent import PairError
from pair_agent.agent.generator import Draw
from pair_agent.envs.agents import pick, reranked_by
from pair_agent.envs.protocol import Environment
from pair_agent.envs.samplers import LlmSampler, likeliest

TOOLS = [{"type": "function", "function": {"name": "open", "parameters": {"type": "object"}}}]


class Doors:
    """The outcome is the number of the door that is opened."""

    tools = TOOLS

    def __init__(self, seed):
        self.messages, self.done, self.success = [{"role": "user", "content": "Open one."}], False, 0

    def step(self, reply):
        self.messages.append(reply)
        for call in reply.get("tool_calls", []):
            self.success = json.loads(call["function"]["arguments"])["door"]
            self.messages.append({"role": "tool", "tool_call_id": call["id"], "content": "Opened."})
        self.done = True


def choice(log_probs, name=None, door=None):
    calls = [{"type": "function", "function": {"name": name, "arguments": json.dumps({"door": door})}}]
    message = {"role": "assistant"} | ({"tool_calls": calls} if name else {"content": "Hmm."})
    return {"message": message, "logprobs": log_probs and {"content": [{"logprob": each} for each in log_probs]}}


class Scripted:
    def __init__(self, *choices):
        self.choices = choices

    def generate(self, messages, n, seed, tools):
        assert tools == TOOLS
        return Draw({"choices": self.choices[:n]})


def outcome(generator, choose):
    env = Environment("doors", Doors)
    episodes = env.start([0])
    env.step(episodes, pick(episodes, LlmSampler("scripted", generator)(episodes, 8), choose))
    return episodes[0].success


def test_a_vote_and_likelihood_choose_among_sound_calls():
    unknown_tool = [choice([0], "smash", 9)] * 3
    generator = Scripted(choice([-2]), *unknown_tool, choice([-0.5] * 4, "open", 2), *[choice([-1], "open", 1)] * 2)
    assert outcome(generator, lambda *_: [0]) == 0
    assert outcome(generator, reranked_by(None)) == 1
    assert outcome(generator, likeliest) == 2


def test_likelihood_needs_log_probabilities():
    with pytest.raises(PairError, match="no log-probabilities"):
        outcome(Scripted(choice(None)), likeliest)
