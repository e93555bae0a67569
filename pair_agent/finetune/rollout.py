"""Whole episodes of the policy in an environment, played side by side and shared among the processes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from pair_agent.agent.decoder import Transcript, Turn, add_replies
from pair_agent.dialogue import Dialogue, Message
from pair_agent.envs.load import logged_prefixes
from pair_agent.envs.protocol import Environment, Episode, Split, play_episodes, worst_outcome
from pair_agent.errors import PairError
from pair_agent.finetune.chat import LeftOut
from pair_agent.finetune.config import PpoConfig
from pair_agent.finetune.policy import Policy
from pair_agent.finetune.processes import map_sharded
from pair_agent.logs.corpus import Logs
from pair_agent.progress import progress


@dataclass
class Rollout:
    ids: list[int]
    turns: list[Turn]
    dialogue: Dialogue
    """Its actions are the policy's turns. Agent messages that the environment supplied are context."""
    cut_short: bool
    """This says whether a limit on turns or tokens ended it."""
    stalled: bool = False
    """This says whether it was cut short before the environment gave it an outcome other than 0."""

    @property
    def external(self) -> list[float]:
        """This is the environment's reward for each turn, with the outcome on the last."""
        rewards = [self.dialogue.messages[action].reward or 0.0 for action in self.dialogue.actions]
        rewards[-1] += self.dialogue.outcome or 0.0
        return rewards


class Player:
    """This plays the policy's episodes, and gives the worst outcome to those that were stopped without one."""

    def __init__(self, policy: Policy, config: PpoConfig) -> None:
        self.policy = policy
        self.config = config
        self.worst: dict[str, float] = {}
        """This is the lowest outcome so far in each environment, or 0 if that is lower."""

    def play(self, env: Environment, seeds: Sequence[int], split: Split) -> list[Rollout]:
        """Play an episode for each seed, which decides the sampling too. Every process must call this, and gets all."""
        size = self.config.parallel_episodes

        def play_share(mine: Sequence[int]) -> list[Rollout]:
            rollouts = []
            for first in range(0, len(mine), size):
                rollouts += _play(self.policy, env, env.start(mine[first : first + size], split), self.config)
            return rollouts

        self.policy.model.eval()
        rollouts = map_sharded(seeds, play_share)
        outcomes = [rollout.dialogue.outcome for rollout in rollouts]
        self.worst[env.name] = worst_outcome([self.worst.get(env.name), *outcomes])
        for rollout in rollouts:
            if rollout.stalled:
                rollout.dialogue = replace(rollout.dialogue, outcome=self.worst[env.name])
        return rollouts

    def figures(self, name: str, rollouts: Sequence[Rollout]) -> dict[str, float]:
        """Return the success of episodes just played in an environment, with what `success_now` needs to restate it."""
        stalled = float(np.mean([rollout.stalled for rollout in rollouts]))
        stalls = {"stalled": stalled, "stalled_outcome": self.worst[name]} if stalled else {}
        return {"success": success(rollouts)} | stalls

    def success_now(self, name: str, figures: dict[str, float]) -> float:
        """Restate an earlier success with the worst outcome known by now, so that it can be compared with a new one."""
        fall = figures.get("stalled_outcome", 0) - self.worst[name]
        return figures["success"] - figures.get("stalled", 0) * fall


def success(rollouts: Sequence[Rollout]) -> float:
    return sum(rollout.dialogue.outcome or 0.0 for rollout in rollouts) / len(rollouts)


def logged_environment(
    logs: Logs, tools: tuple[str, ...], policy: Policy, config: PpoConfig
) -> tuple[Environment, LeftOut]:
    """Make `--env logged` of the dialogues whose every prefix the chat template can hold, and name the others."""
    usable, left_out, room = np.zeros(len(logs), bool), LeftOut(), _prompt_room(policy, config)
    with progress("Checking the prefixes", len(logs)) as advance:
        for index, logged in enumerate(logs):
            dialogue = replace(logged, tools=logged.tools or tools)
            with left_out.if_refused(dialogue):
                for action in dialogue.actions:
                    policy.chat.opening(dialogue.messages[:action], room, dialogue.tools)
                policy.chat.note_unlisted_calls(dialogue)
                usable[index] = True
            advance()
    left_out.report("logged")
    for kind, members in (("training", logs.splits == "train"), ("held-out", logs.splits != "train")):
        if members.any() and not usable[members].any():
            raise PairError(f"The chat template can hold no {kind} dialogue: {next(iter(left_out))}.")
    return logged_prefixes(logs, tools, usable), left_out


def _prompt_room(policy: Policy, config: PpoConfig) -> int:
    """Return how many tokens may come before a reply."""
    return policy.max_tokens - min(config.reply_tokens, policy.max_tokens // 2)


def _play(policy: Policy, env: Environment, episodes: list[Episode], config: PpoConfig) -> list[Rollout]:
    seed = np.random.SeedSequence([config.seed, episodes[0].seed]).generate_state(1).item()
    generator = torch.Generator(policy.device).manual_seed(seed)
    room = _prompt_room(policy, config)
    reply_tokens = policy.max_tokens - room
    transcripts = {each: Transcript(policy.chat.opening(each.messages, room, each.tools)) for each in episodes}
    actions: dict[Episode, list[int]] = {episode: [] for episode in episodes}

    def said(episode: Episode) -> Message:
        transcript = transcripts[episode]
        return policy.chat.read(transcript.ids[: transcript.turns[-1].start], transcript.reply, episode.tools)

    def catch_up(episode: Episode) -> bool:
        """Append the tokens of what answered the last reply, unless that would leave no room for the next."""
        if actions[episode]:
            response = policy.chat.between(transcripts[episode].reply, episode.messages[actions[episode][-1] :])
            if len(transcripts[episode].ids) + len(response) > room:
                return False
            transcripts[episode].ids += response
        return True

    def agent(active: list[Episode]) -> list[Message | None]:
        speaking = {episode: transcripts[episode] for episode in active if catch_up(episode)}
        for episode in transcripts.keys() - speaking.keys():
            transcripts[episode].past = None  # which frees its memory
        if speaking:
            with policy.autocast():
                add_replies(
                    policy.model,
                    list(speaking.values()),
                    reply_tokens,
                    lambda logits, _: logits / config.temperature,
                    lambda transcript: transcript.ids[-1] in policy.stops,
                    generator,
                )
        for episode in speaking:
            actions[episode].append(len(episode.messages))
        return [said(episode) if episode in speaking else None for episode in active]

    play_episodes(episodes, agent, config.max_turns, env.step)
    return [_rollout(transcripts[episode], episode, actions[episode], env.judged) for episode in episodes]


def _rollout(transcript: Transcript, episode: Episode, actions: list[int], judged: bool) -> Rollout:
    messages = tuple(
        message._replace(context=index not in actions) if message.role == "agent" else message
        for index, message in enumerate(episode.messages)
    )
    outcome = episode.success if judged else None
    dialogue = Dialogue(f"{episode.name} {episode.seed}", messages, outcome, tools=episode.tools)
    return Rollout(transcript.ids, transcript.turns, dialogue, not episode.done, judged and episode.stalled)
