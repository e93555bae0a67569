"""What PPO needs and was not given: logs, PAIR and a warm start. Each is kept in the run's folder, and made once."""

import math
from pathlib import Path
from typing import cast

from pair_agent.envs.agents import write_logs
from pair_agent.envs.config import SimulateConfig
from pair_agent.envs.load import DOMAINS, load_environment
from pair_agent.envs.logged import logged_prefixes
from pair_agent.errors import PairError
from pair_agent.finetune.config import LOGGED, TINY, PolicyOptions, PpoConfig, SftConfig
from pair_agent.finetune.judge import Judge, draw
from pair_agent.finetune.learner import Learner
from pair_agent.finetune.policy import Policy
from pair_agent.finetune.processes import pass_size, team
from pair_agent.finetune.sft import read_aloud, sft
from pair_agent.logs.corpus import Logs
from pair_agent.logs.load import load_logs
from pair_agent.progress import say
from pair_agent.rerank.reranker import Reranker
from pair_agent.reward.config import TrainConfig
from pair_agent.reward.io import MANIFEST
from pair_agent.reward.train import train

LOGS, PAIR, SFT = "logs.jsonl", "pair", "sft"


class Stages:
    def __init__(self, config: PpoConfig, folder: Path) -> None:
        """Open all that the settings name, so that a mistake shows before anything is replaced or trained."""
        if config.pair_weight and not (config.pair or config.logs or config.simulate):
            raise PairError("Give a PAIR model with --pair, or --logs to train one on, or do without: --pair-weight 0.")
        pass_size(config.step_episodes, "--step-episodes", config)
        self.config, self.folder = config, folder
        self.env = None if config.env == LOGGED else load_environment(config.env)
        self.kept = list(map(load_environment, config.keep))
        team().check_all_can_read(config.logs)
        self.logs = read_aloud(config.logs, config) if config.logs else None
        if config.pair:
            Reranker.load(config.pair, "cpu")
        policy = None if config.model == TINY else Policy.load(config.model, config)
        self.policy = None if config.sft_epochs else policy

    def learner(self) -> Learner:
        config, pair = self.config, self.config.pair
        logs = load_logs(team().run_on_main(self._simulate)) if config.simulate else self.logs
        if logs and config.pair_weight and not pair:
            pair = team().run_on_main(lambda: self._train_pair(logs))
        policy = self.policy or self._warm_start(logs)
        judge = Judge(pair, logs, config, self.folder) if pair else None
        return Learner(policy, self.env or logged_prefixes(cast(Logs, logs)), self.kept, judge, config)

    def _simulate(self) -> Path:
        config, path = self.config, self.folder / LOGS
        if not path.exists():
            domain = "both" if config.keep else DOMAINS.get(config.env, "both")
            success = write_logs(SimulateConfig(dialogues=config.simulate, domain=domain, seed=config.seed), path)
            say(f"Simulated {config.simulate:,} dialogues of the flawed agent; {success:.0%} succeeded.")
        return path

    def _train_pair(self, logs: Logs) -> str:
        config, path = self.config, self.folder / PAIR
        if not (path / MANIFEST).exists():
            dialogues = draw(logs, config.pair_dialogues, config.seed) if config.pair_dialogues else logs
            settings = TrainConfig(
                encoder_layers=config.pair_encoder_layers, epochs=config.pair_epochs, seed=config.seed, resume=True
            )
            say(train(dialogues, path, settings, alone=True).describe())
        return str(path)

    def _warm_start(self, logs: Logs | None) -> Policy:
        config, path = self.config, self.folder / SFT
        if not path.exists():
            shared = config.model_dump(include=set(PolicyOptions.model_fields) - {"accumulation"})
            size = math.lcm(config.sft_step_dialogues, team().world_size)
            settings = SftConfig(
                **shared, epochs=config.sft_epochs, dialogues=config.sft_dialogues, step_dialogues=size
            )
            say(sft(logs, path, settings).describe())
        return Policy.load(str(path), config.model_copy(update={"lora_rank": 0}) if config.model == TINY else config)
