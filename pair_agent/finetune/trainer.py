"""PPO's update on TRL's `GRPOTrainer`. Every use of TRL's private methods is in this file.

TRL has no `PPOTrainer` any more. Its GRPO loss is PPO's clipped objective with a KL penalty, and only the advantages
differ. So this subclass supplies whole episodes with a critic's advantage for each turn, in place of groups of
completions, and leaves the loss, the minibatches, the epochs and the processes to TRL.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from datasets import Dataset
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PrinterCallback
from trl import GRPOConfig, GRPOTrainer

from pair_agent.finetune.processes import get_processes, micro_batch_size, trainer_arguments
from pair_agent.finetune.rollout import Rollout

if TYPE_CHECKING:
    from pair_agent.finetune.learner import Learner

_GROUP = 2
"""TRL insists on groups of prompts. Ours are placeholders, and one pass over them is one iteration."""
_UNSAMPLED = -100.0
"""Tokens that the policy did not sample get this reference log-probability, so their masked KL cannot overflow."""
_METRICS = {"entropy": "entropy", "clip_ratio/region_mean": "clipped", "grad_norm": "gradient_norm"}


class PpoTrainer(GRPOTrainer):
    def __init__(self, learner: "Learner", folder: Path) -> None:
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

    def _generate_and_score_completions(self, inputs: Any) -> dict[str, Any]:
        rollouts, advantages = self.learner.collect_rollouts()
        batch = self.batch(get_processes().shard(rollouts), get_processes().shard(advantages))
        sampled = batch["tool_mask"]
        log_ratios = (batch["old_per_token_logps"] - batch["ref_per_token_logps"]) * sampled
        divergence, tokens = self.accelerator.reduce(torch.stack([log_ratios.sum(), sampled.sum()]), "sum")
        self.learner.metrics["kl"] = (divergence / tokens).item()
        self.learner.policy.model.train()
        return batch | {"num_items_in_batch": tokens}

    def batch(self, rollouts: Sequence[Rollout], advantages: Sequence[Tensor]) -> dict[str, Tensor]:
        """Make a row for each episode, so that its history is read once and all processes have equally many rows.

        The first token stands as TRL's prompt. `tool_mask` keeps the loss to the tokens that the policy sampled.
        """
        ids = pad_sequence([torch.tensor(rollout.ids) for rollout in rollouts], batch_first=True)
        mask = (torch.arange(ids.shape[1]) < torch.tensor([[len(rollout.ids)] for rollout in rollouts])).long()
        sampled, old, credit = torch.zeros(3, *ids.shape)
        for row, rollout in enumerate(rollouts):
            for turn, advantage in zip(rollout.turns, advantages[row], strict=True):
                sampled[row, turn.span] = 1
                credit[row, turn.span] = advantage
                old[row, turn.span] = torch.tensor(turn.log_probs)
        ids, mask, sampled, old, credit = (each.to(self.args.device) for each in (ids, mask, sampled, old, credit))
        with torch.no_grad(), self.learner.policy.with_weights(self.learner.starting_weights):
            reference = self.log_probs(ids, mask)
        return {
            "prompt_ids": ids[:, :1],
            "prompt_mask": mask[:, :1],
            "completion_ids": ids[:, 1:],
            "completion_mask": mask[:, 1:],
            "tool_mask": sampled[:, 1:],
            "advantages": credit[:, 1:],
            "old_per_token_logps": old[:, 1:],
            "ref_per_token_logps": reference.masked_fill(sampled[:, 1:] == 0, _UNSAMPLED),
        }

    def log_probs(self, ids: Tensor, mask: Tensor) -> Tensor:
        """Return each next token's log-probability, (rows, tokens - 1). Rows of like length pass together."""
        result = torch.zeros(len(ids), ids.shape[1] - 1, device=ids.device)
        for rows in mask.sum(1).argsort().split(self.args.per_device_train_batch_size):
            length = int(mask[rows].sum(1).max())
            result[rows, : length - 1] = self._get_per_token_logps_and_entropies(
                self.model, ids[rows, :length], mask[rows, :length], length - 1
            )[0]
        return result

    def compute_loss(
        self, model: Any, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Tensor:
        # TRL trims each pass's padding from everything but the advantages.
        inputs = inputs | {"advantages": inputs["advantages"][:, : inputs["completion_ids"].shape[1]]}
        loss = super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        ewc = self.learner.retention.ewc
        return loss + ewc.penalty() / self.args.gradient_accumulation_steps if ewc else loss

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """TRL logs after each iteration's last step, and once more at the end."""
        super().log(logs, start_time)
        if "loss" in logs:
            self.learner.finish_iteration({ours: logs[theirs] for theirs, ours in _METRICS.items()})
