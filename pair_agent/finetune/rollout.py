"""Whole episodes of the policy in an environment, played side by side and shared among the processes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from pair_agent.dialogue import Dialogue
from pair_agent.envs.protocol import Environment, Episode, Split
from pair_agent.finetune.config import PpoConfig
from pair_agent.finetune.policy import Policy
from pair_agent.finetune.processes import shared_out
from pair_agent.finetune.sampling import Transcript, Turn, add_replies


@dataclass
class Rollout:
    ids: list[int]
    turns: list[Turn]
    dialogue: Dialogue
    """Its actions are the policy's turns. Agent messages that the environment supplied are context."""
    cut_short: bool
    """Whether a limit on turns or tokens ended it."""

    @property
    def external(self) -> list[float]:
        """The environment's reward for each turn, with the outcome on the last."""
        rewards = [self.dialogue.messages[action].reward or 0.0 for action in self.dialogue.actions]
        rewards[-1] += self.dialogue.outcome or 0.0
        return rewards


def play(policy: Policy, env: Environment, seeds: Sequence[int], split: Split, config: PpoConfig) -> list[Rollout]:
    """Every process must call this, and each gets all the rollouts. The seeds decide the sampling too."""

    def play_share(mine: Sequence[int]) -> list[Rollout]:
        rollouts = []
        for first in range(0, len(mine), config.parallel_episodes):
            rollouts += _play(policy, env, env.start(mine[first : first + config.parallel_episodes], split), config)
        return rollouts

    policy.model.eval()
    return shared_out(seeds, play_share)


def success(rollouts: Sequence[Rollout]) -> float:
    return sum(rollout.dialogue.outcome or 0.0 for rollout in rollouts) / len(rollouts)


def _play(policy: Policy, env: Environment, episodes: list[Episode], config: PpoConfig) -> list[Rollout]:
    seed = np.random.SeedSequence([config.seed, episodes[0].seed]).generate_state(1).item()
    generator = torch.Generator(policy.device).manual_seed(seed)
    chat, limit = policy.chat, min(config.reply_tokens, policy.max_tokens // 2)
    room = policy.max_tokens - limit
    transcripts = [Transcript(chat.opening(episode.messages, room)) for episode in episodes]
    actions: list[list[int]] = [[] for _ in episodes]
    going = list(range(len(episodes)))
    while going:
        add_replies(policy, [transcripts[i] for i in going], config.temperature, limit, generator)
        replies = [transcripts[i].ids[transcripts[i].turns[-1].span] for i in going]
        for i in going:
            actions[i].append(len(episodes[i].messages))
        env.step([episodes[i] for i in going], list(map(chat.text, replies)))
        answered, going = going, []
        for i, reply in zip(answered, replies, strict=True):
            if not episodes[i].done and len(actions[i]) < config.max_turns:
                response = chat.between(reply, episodes[i].messages[actions[i][-1] + 1 :])
                if len(transcripts[i].ids) + len(response) <= room:
                    transcripts[i].ids += response
                    going.append(i)
                    continue
            transcripts[i].past = None
    return [_rollout(*parts, env.judged) for parts in zip(transcripts, episodes, actions, strict=True)]


def _rollout(transcript: Transcript, episode: Episode, actions: list[int], judged: bool) -> Rollout:
    messages = tuple(
        message._replace(context=index not in actions) if message.role == "agent" else message
        for index, message in enumerate(episode.messages)
    )
    dialogue = Dialogue(f"{episode.name} {episode.seed}", messages, episode.success if judged else None)
    return Rollout(transcript.ids, transcript.turns, dialogue, not episode.done)
