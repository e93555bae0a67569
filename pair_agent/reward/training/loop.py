"""The training loop. `Trainer.state_dict` is its whole state, so an interrupted run goes on exactly."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from pair_agent.errors import PairError
from pair_agent.processes import Processes
from pair_agent.progress import console, progress, say
from pair_agent.reward.config import TrainConfig
from pair_agent.reward.model import PairModel
from pair_agent.reward.training.losses import WEIGHTS, losses
from pair_agent.reward.training.metrics import Metrics
from pair_agent.reward.training.optimiser import Whitened
from pair_agent.reward.training.sampler import Lesson
from pair_agent.reward.training.schedule import SETTLED
from pair_agent.reward.training.validation import Validation
from pair_agent.reward.training.workspace import Workspace

_WARMUP_STEPS = 30
_LOGGED_STEPS = 20
_UPDATE_PACE = 0.3
"""An update starts from good weights, which full steps would shake apart."""
_CHECK_SHARE = 0.04
"""Of --max-minutes, for each validation."""


@dataclass
class Position:
    step: int = 0
    epoch: int = 0
    batch: int = 0
    """How many of the epoch's batches are behind it."""
    tuned_steps: int = 0
    seconds: float = 0.0
    epoch_loss: float = 0.0
    best_loss: float = math.inf
    best_epoch: int = 0
    finished: bool = False
    rows: list[dict[str, float]] = field(default_factory=list)
    """The metrics so far."""


class Trainer:
    def __init__(
        self,
        model: PairModel,
        encoder_weights: list[nn.Parameter],
        penalty: Callable[[], Tensor] | None,
        config: TrainConfig,
        processes: Processes,
    ) -> None:
        self.model, self.penalty, self.config, self.processes = model, penalty, config, processes
        self.weights = [*model.learned.parameters(), *encoder_weights]
        self.average, self.best = ([weight.detach().clone() for weight in self.weights] for _ in range(2))
        self.optimiser = _optimiser(model, encoder_weights, config, config.accumulate * processes.world_size)
        self.scaler = torch.amp.GradScaler(
            processes.device.type, enabled=config.precision == "fp16" and bool(encoder_weights)
        )
        self.at = Position()
        self._encoder_weights = encoder_weights
        # A turn-wise head learns first from cached vectors, which costs next to nothing.
        share = config.tuning_share or (1 if model.network.reads_tokens else 0.5)
        self._tuned_from = 1 - share if encoder_weights else math.inf
        staged = config.curriculum or config.expert_logs
        self._settled = max(SETTLED if staged else 0, self._tuned_from if encoder_weights else 0)
        self._limit = 60 * (config.max_minutes or math.inf)

    def fit(
        self, plans: list[list[Lesson]], checks: list[Lesson], workspace: Workspace, metrics: Metrics, started: float
    ) -> None:
        """Leaves in the model the running average of its weights at the best epoch."""
        at, size = self.at, self.config.accumulate * self.processes.world_size
        steps = sum(math.ceil(len(plan) / size) for plan in plans)
        started, begun, saved = started - at.seconds, time.monotonic() - started, time.monotonic()
        # The last validations and saving need time too. If encoding took it all, training still gets a part.
        allowed = max(self._limit * (1 - 3 * _CHECK_SHARE) - begun, 0.2 * self._limit)
        with progress("Training", steps) as advance:
            advance(at.step)
            self.model.train()
            while not at.finished:
                at.seconds = time.monotonic() - started
                spent = self.processes.gather((at.seconds - begun) / allowed)[0] if self.config.max_minutes else 0
                done = max(at.step / steps, min(spent, 1))
                parts = self._step(plans[at.epoch][at.batch : at.batch + size], done)
                at.step, at.batch, at.epoch_loss = at.step + 1, at.batch + size, at.epoch_loss + parts["loss"]
                advance(note=f"epoch {at.epoch + 1}, loss {parts['loss']:.2f}")
                if at.step % _LOGGED_STEPS == 1:
                    self._log(metrics, parts | {"learning_rate": self.optimiser.param_groups[0]["lr"]})
                if at.batch >= len(plans[at.epoch]) or done == 1:
                    self._end_epoch(checks, metrics, math.ceil(at.batch / size))
                    waited = at.epoch - 1 - max(at.best_epoch, math.ceil(self._settled * len(plans)) - 1)
                    at.finished = at.epoch == len(plans) or done == 1 or waited >= self.config.patience
                if self.processes.is_main_process and time.monotonic() - saved >= self.config.checkpoint_seconds:
                    workspace.save(self.state_dict())
                    saved = time.monotonic()
        say(f"Trained for {at.epoch} of at most {len(plans)} epochs, and kept epoch {at.best_epoch + 1}.")
        _copy(self.best, self.weights)
        self.model.eval()

    def _step(self, lessons: Sequence[Lesson], done: float) -> dict[str, float]:
        """One step of the optimiser, on these batches. Each process takes its share."""
        model, at, tuning = self.model, self.at, done >= self._tuned_from
        at.tuned_steps += tuning
        for weight in self._encoder_weights:
            weight.requires_grad_(tuning)
        for group in self.optimiser.param_groups:
            age = at.tuned_steps if group.get("encoder") else at.step + 1
            group["lr"] = group["peak"] * min(age / _WARMUP_STEPS, 1, 1.5 * (1 - done))

        totals: Counter[str] = Counter()
        for index in self.processes.shard(range(len(lessons))):
            # By its place in the run, so that a batch gets the same noise in any process and after any interruption.
            self.processes.seed(self.config.seed, at.epoch, at.batch + index)
            example = lessons[index].example()
            batch, vectors = model.vectors_of(example.batch, tuning and not model.network.reads_tokens)
            output = model(batch, example.choices, vectors)
            parts = losses(output, model.labels(output), example, self.config.loss)
            if self.penalty:
                parts["ewc"] = self.penalty()
            parts["loss"] = torch.stack([WEIGHTS.get(name, 1) * part for name, part in parts.items()]).sum()
            self.scaler.scale(parts["loss"] / len(lessons)).backward()
            values = torch.stack(list(parts.values())) / len(self.processes.shard(lessons))
            totals.update(dict(zip(parts, values.tolist(), strict=True)))

        active = [weight for weight in self.weights if weight.requires_grad]
        self.processes.sum_gradients(active)
        self.scaler.scale(torch.zeros((), device=self.processes.device))  # readies it in a process that had no batch
        self.scaler.unscale_(self.optimiser)
        if nn.utils.clip_grad_norm_(active, 1.0).isfinite():
            self.optimiser.step()
        elif not self.scaler.is_enabled() or self.scaler.get_scale() <= 1:  # fp16 overflows until its scale is found
            raise PairError("Training diverged. Lower --learning-rate.")
        self.scaler.update()
        self.optimiser.zero_grad()
        with torch.no_grad():
            torch._foreach_lerp_(self.average, [*self.weights], 1 / (1 + (at.step + 1) / 12))
        return {"loss": 0.0} | totals

    def validate(self, checks: list[Lesson], afresh: bool) -> Validation:
        return Validation.of(self.model.eval(), checks, afresh, self.processes, _CHECK_SHARE * self._limit)

    def _end_epoch(self, checks: list[Lesson], metrics: Metrics, steps: int) -> None:
        at = self.at
        with self._averaged():
            held_out = self.validate(checks, at.tuned_steps > 0 and not self.model.network.reads_tokens)
        if held_out.loss < at.best_loss:
            at.best_loss, at.best_epoch = held_out.loss, at.epoch
            _copy(self.average, self.best)
        row = {
            "training_loss": at.epoch_loss / steps,
            "validation_fit_loss": float(held_out.fit_loss.mean()),
            "validation_advantage_explained": held_out.explained,
        }
        self._log(metrics, row)
        if not console.is_terminal:  # where there is no bar
            say(f"Epoch {at.epoch + 1}: validation fit loss {row['validation_fit_loss']:.3f}")
        at.epoch, at.batch, at.epoch_loss = at.epoch + 1, 0, 0.0
        self.model.train()

    def _log(self, metrics: Metrics, values: dict[str, float]) -> None:
        self.at.rows.append(row := {"step": self.at.step, "epoch": self.at.epoch + 1} | values)
        metrics.add(row)

    @contextmanager
    def _averaged(self) -> Iterator[None]:
        latest = [weight.detach().clone() for weight in self.weights]
        _copy(self.average, self.weights)
        yield
        _copy(latest, self.weights)

    def state_dict(self) -> dict[str, Any]:
        return {
            "position": asdict(self.at),
            "weights": [weight.detach() for weight in (*self.weights, *self.average, *self.best)],
            "optimiser": self.optimiser.state_dict(),
            "scaler": self.scaler.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.at = Position(**state["position"])
        _copy(state["weights"], [*self.weights, *self.average, *self.best])
        self.optimiser.load_state_dict(state["optimiser"])
        self.scaler.load_state_dict(state["scaler"])


def _optimiser(model: PairModel, encoder_weights: list[nn.Parameter], config: TrainConfig, batches: int) -> Whitened:
    """Steps of several batches are fewer and surer, and so they are longer."""
    pace = math.sqrt(min(batches, 4)) * (_UPDATE_PACE if config.start_from else 1)
    rate, named = pace * config.learning_rate, dict(model.learned.named_parameters())
    grams = [named.pop(name) for name in list(named) if name.endswith(".grams")]
    large = [named.pop(name) for name in list(named) if named[name].ndim == 2 and min(named[name].shape) >= 128]
    lora = config.tuning_for(model.design.architecture) == "lora"
    encoder_rate = pace * (config.encoder_learning_rate or (1e-3 if lora else 1e-4))
    groups: list[dict[str, Any]] = [
        {"params": list(named.values()), "peak": rate},
        {"params": large, "peak": 4 * rate, "whiten": True},
        {"params": grams, "peak": 4 * rate},  # each row is met only now and then
        {"params": encoder_weights, "peak": encoder_rate, "encoder": True},
    ]
    # In an update, decay would wear away whatever the new logs do not use.
    return Whitened(
        [group for group in groups if group["params"]], rate, 0 if config.start_from else config.weight_decay
    )


@torch.no_grad()
def _copy(sources: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
    for source, target in zip(sources, targets, strict=True):
        target.copy_(source)
