"""Supervised training of the tiny model, which starts from nothing and has minutes to learn in."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from trl import SFTTrainer

from pair_agent.finetune.examples import IGNORED
from pair_agent.rl.shampoo import WhitenedAdamW

_RECALL_WEIGHT = 0.03
_FASTER = 7
"""Than the learning rate, for whitened matrices and for the recall head."""


class TinyTrainer(SFTTrainer):
    """At each token of an agent turn, a second head must also tell which tokens the user has said so far.

    A pretrained model keeps track of what it was told. Imitating an agent that often forgets never teaches that, and
    PPO then has nothing to build on. The head is dropped after training.
    """

    def __init__(self, model: Any, args: Any, **given: Any) -> None:
        weights, rate = dict(model.named_parameters()), args.learning_rate
        matrices = [weights.pop(name) for name in list(weights) if name.endswith("proj.weight")]
        model.recall = nn.Linear(model.config.hidden_size, model.config.vocab_size, device=model.device)
        nn.init.normal_(model.recall.weight, std=0.004)
        nn.init.constant_(model.recall.bias, -4)
        groups: list[dict[str, Any]] = [
            {"params": list(weights.values())},
            {"params": matrices, "lr": _FASTER * rate, "whiten": True},
            {"params": list(model.recall.parameters()), "lr": _FASTER * rate},
        ]
        super().__init__(model, args, optimizers=(WhitenedAdamW(groups, rate, 0), None), **given)
        self._network = model

    def train(self, *args: Any, **kwargs: Any) -> Any:
        output = super().train(*args, **kwargs)
        del self._network.recall
        return output

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        ids, labels, network = inputs["input_ids"], inputs["labels"], self._network
        states: list[Tensor] = []
        with network.model.norm.register_forward_hook(lambda _, __, output: states.append(output)):
            loss = super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        if not model.training:
            return loss
        places = torch.arange(ids.shape[1], device=ids.device).expand_as(ids)
        first = ids.new_full((len(ids), network.recall.out_features), ids.shape[1])
        first.scatter_reduce_(1, ids, places.masked_fill(labels != IGNORED, ids.shape[1]), "amin")
        rows, speaking = (labels[:, 1:] != IGNORED).nonzero().T
        logits, heard = network.recall(states[0][rows, speaking].float()), first[rows] <= speaking[:, None]
        recall = functional.binary_cross_entropy_with_logits(logits, heard.float(), reduction="sum") / len(rows)
        return loss + _RECALL_WEIGHT * recall / self.args.gradient_accumulation_steps
