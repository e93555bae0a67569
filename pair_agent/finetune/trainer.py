"""PPO's update on TRL's `GRPOTrainer`. Every use of TRL's private methods is in this file.

TRL has no `PPOTrainer` any more. Its GRPO loss is PPO's clipped objective with a KL penalty, and only the advantages
differ. So this subclass supplies whole episodes with a critic's advantage for each turn, in place of groups of
completions, and leaves the loss, the minibatches, the epochs and the processes to TRL.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from datasets import Dataset
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PrinterCallback
from trl import GRPOConfig, GRPOTrainer
from trl.trainer import utils as trl_utils

from pair_agent.finetune.chat import IGNORED
from pair_agent.finetune.processes import get_processes, micro_batch_size, trainer_arguments

if TYPE_CHECKING:
    from pair_agent.finetune.learner import Learner

_GROUP = 2
"""TRL insists on groups of prompts. Ours are placeholders, and one pass over them is one iteration."""
_UNSAMPLED = -100.0
"""Tokens that the policy did not sample get this reference log-probability, so their masked KL cannot overflow."""
_METRICS = {"entropy": "entropy", "clip_ratio/region_mean": "clipped", "grad_norm": "gradient_norm"}


def score_only_labelled_tokens() -> None:
    """Without Triton, TRL's head scores every token and masks the result. With tools, that doubles a step's time."""
    trl_utils._use_triton = lambda device: True  # in that module, it decides nothing else


class PpoTrainer(GRPOTrainer):
    def __init__(self, learner: "Learner", folder: Path) -> None:
        score_only_labelled_tokens()
        self.learner = learner
        config = learner.config
        arguments = GRPOConfig(
            **trainer_arguments(config, folder),
            num_train_epochs=config.iterations - learner.iteration,
            generation_batch_size=config.iteration_episodes,
            per_device_train_batch_size=micro_batch_size(config.step_episodes, "--step-episodes", config),
            num_generations=_GROUP,
            num_iterations=config.epochs,
            loss_type="dapo",  # every sampled token weighs the same, as the gradient of a reply's probability has it
            epsilon=config.clip,
            temperature=config.temperature,
            disable_dropout=True,
            pad_to_multiple_of=None,
            lr_scheduler_type="constant",
            logging_strategy="epoch",
        )
        super().__init__(
            learner.policy.model,
            reward_funcs=lambda **_: [],  # required, and never called
            args=arguments,
            train_dataset=Dataset.from_dict({"prompt": [""] * (config.iteration_episodes // _GROUP)}),
            processing_class=learner.policy.chat.tokenizer,
            optimizers=(learner.optimiser, None),
        )
        self.remove_callback(PrinterCallback)
        self.beta = config.kl_weight  # only now, or TRL would load a reference model of its own
        for module in learner.policy.model.modules():  # `disable_dropout` misses what is a number and not a layer
            for name, value in list(vars(module).items()):
                if "dropout" in name and type(value) is float:
                    setattr(module, name, 0.0)

    def _prepare_inputs(self, generation_batch: Any) -> dict[str, Any]:
        """TRL asks for an iteration's episodes here, and splits them into the batches of its passes."""
        earlier = self._buffered_inputs
        inputs = super()._prepare_inputs(generation_batch)
        if self._buffered_inputs is not earlier:
            self.add_log_probs(self._buffered_inputs)
        return inputs

    def _generate_and_score_completions(self, inputs: Any) -> dict[str, Any]:
        """Make a row for each episode, so that its history is read once and all processes have equally many rows.

        The first token stands as TRL's prompt. `tool_mask` keeps the loss to the tokens that the policy sampled.
        """
        rollouts, advantages = self.learner.collect_rollouts()
        tokens = sum(len(turn.log_probs) for rollout in rollouts for turn in rollout.turns)
        mine, my_advantages = get_processes().shard(rollouts), get_processes().shard(advantages)
        ids = pad_sequence([torch.tensor(rollout.ids) for rollout in mine], batch_first=True)
        mask = (torch.arange(ids.shape[1]) < torch.tensor([[len(rollout.ids)] for rollout in mine])).long()
        sampled, old, credit = torch.zeros(3, *ids.shape)
        for row, rollout in enumerate(mine):
            for turn, advantage in zip(rollout.turns, my_advantages[row], strict=True):
                sampled[row, turn.span] = 1
                credit[row, turn.span] = advantage
                old[row, turn.span] = torch.tensor(turn.log_probs)
        self.learner.policy.model.train()
        batch = {
            "prompt_ids": ids[:, :1],
            "prompt_mask": mask[:, :1],
            "completion_ids": ids[:, 1:],
            "completion_mask": mask[:, 1:],
            "tool_mask": sampled[:, 1:],
            "advantages": credit[:, 1:],
            "old_per_token_logps": old[:, 1:],
            "num_items_in_batch": torch.tensor(float(tokens)),
        }
        return {name: tensor.to(self.args.device) for name, tensor in batch.items()}

    @torch.no_grad()
    def add_log_probs(self, batches: Sequence[dict[str, Any]]) -> None:
        """Give each batch the starting policy's log-probabilities, and note the KL divergence from them.

        In bf16, rounding depends on a batch's shape by as much as the clip allows. So the sampler's log-probabilities
        are then replaced by those of the very batches that will learn, and the first ratio is exactly 1. If an
        iteration is one step, TRL takes them from that step itself.
        """
        config = self.learner.config
        is_one_step = config.epochs == 1 and config.step_episodes == config.iteration_episodes
        if config.bf16 and not is_one_step:
            for batch in batches:
                batch["old_per_token_logps"] = self.log_probs(batch)
        divergence = torch.zeros((), device=self.args.device)
        with self.learner.policy.with_weights(self.learner.starting_weights):
            for batch in batches:
                reference, sampled = self.log_probs(batch), batch["tool_mask"]
                divergence += ((batch["old_per_token_logps"] - reference) * sampled).sum()
                batch["ref_per_token_logps"] = reference.masked_fill(sampled == 0, _UNSAMPLED)
                if config.bf16 and is_one_step:
                    del batch["old_per_token_logps"]
        divergence = self.accelerator.reduce(divergence, "sum")
        self.learner.metrics["kl"] = (divergence / batches[0]["num_items_in_batch"]).item()

    def log_probs(self, batch: dict[str, Any]) -> Tensor:
        """Return the log-probability of each sampled token, (rows, tokens - 1). The others get 0."""
        ids, mask = (torch.cat([batch[f"prompt_{name}"], batch[f"completion_{name}"]], 1) for name in ("ids", "mask"))
        with self._scoring_only(batch["tool_mask"]):
            return self._get_per_token_logps_and_entropies(self.model, ids, mask, ids.shape[1] - 1)[0]

    def _scoring_only(self, sampled: Tensor) -> AbstractContextManager[Any]:
        """TRL has the head score the users' and tools' tokens too, which are most, and only then masks them."""

        def unlabel(_: Any, args: Any, inputs: dict[str, Any]) -> None:
            inputs["labels"][:, 1:].masked_fill_(sampled == 0, IGNORED)

        return self.learner.policy.model.register_forward_pre_hook(unlabel, with_kwargs=True)

    def compute_loss(
        self, model: Any, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Tensor:
        # TRL trims each pass's padding from everything but the advantages.
        inputs = inputs | {"advantages": inputs["advantages"][:, : inputs["completion_ids"].shape[1]]}
        with self._scoring_only(inputs["tool_mask"]):
            loss = super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        ewc = self.learner.retention.ewc
        return loss + ewc.penalty() / self.args.gradient_accumulation_steps if ewc else loss

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """TRL logs after each iteration's last step, and once more at the end."""
        super().log(logs, start_time)
        if "loss" in logs:
            self.learner.finish_iteration({ours: logs[theirs] for theirs, ours in _METRICS.items()})
