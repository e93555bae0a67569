"""The training loop, and the run that it belongs to. An interrupted run goes on exactly, from `Trainer.state_dict`."""

import math
import shutil
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from xxhash import xxh3_64

from pair_agent.errors import PairError
from pair_agent.logs.ratings import Ratings
from pair_agent.processes import Processes
from pair_agent.progress import console, progress, say
from pair_agent.reward.advantages import Source
from pair_agent.reward.config import ResolvedConfig, TrainConfig
from pair_agent.reward.io import MODEL_FOLDER, Summary, read_summary
from pair_agent.reward.model import PairModel
from pair_agent.reward.sampler import SETTLED, BatchSpec, Schedule, TrainingBatch
from pair_agent.reward.validation import LOSS_WEIGHTS, Validation, compute_losses
from pair_agent.rl.shampoo import WhitenedAdamW
from pair_agent.runs import (
    METRICS,
    TRACKERS,
    MetricsLog,
    OutputFolder,
    load_checkpoint,
    save_checkpoint,
    tracker_classes,
)

_WARMUP_STEPS = 30
_LOGGED_STEPS = 20
_UPDATE_PACE = 0.3
"""An update starts from good weights, which full steps would shake apart."""
_VALIDATION_TIME = 0.04
"""Each validation may take this share of --max-minutes."""

_CHECKPOINT = "checkpoint.pt"
_NOT_HASHED = {"overwrite", "resume", "checkpoint_seconds", "tracker", "description", "cache_dir", "skipped_file"}
"""These settings do not change what is learned, and so may change when a run is resumed."""
_ALWAYS_HASHED = """
    messages_field id_field group_field role_field text_field turn_field time_field keep_row_order date_order
    file_is_dialogue user_role agent_role staff_role system_role tool_role ignore_role outcome_field outcome_map
    outcome_file outcome_id_field outcome_sheet turn_reward_field label_field file_encoding delimiter literal_quotes
    decimal_mark sheet hub_config hub_split skip_bad validation_share test_share expert estimator gamma gae_lambda
    encoder encoder_layers message_tokens tool_tokens system_tokens seed architecture fusion width history_tokens
    tuning tuning_share lora_rank separate_encoders veto veto_threshold expert_logs curriculum template_damping
    ratings start_from ewc replay replay_ratio epochs max_minutes patience batch_actions accumulate learning_rate
    encoder_learning_rate loss weight_decay dropout device precision
"""
"""Stored checkpoints are named by these settings, in this order. Any other counts only when it is off its default."""


@dataclass
class TrainerState:
    step: int = 0
    epoch: int = 0
    batch: int = 0  # how many of the epoch's batches are done
    tuned_steps: int = 0
    seconds: float = 0.0
    epoch_loss: float = 0.0
    best_loss: float = math.inf
    best_epoch: int = 0
    finished: bool = False
    rows: list[dict[str, float]] = field(default_factory=list)  # the metrics so far


class Trainer:
    """The trainer keeps a running average of the weights, validates it after each epoch, and ends with the best.

    It scales fp16 losses with torch's GradScaler, and not through an `Accelerator`. That has one precision and one
    set of processes for the whole program, and PPO trains PAIR in the middle of its own run.
    """

    def __init__(
        self,
        model: PairModel,
        encoder_weights: list[nn.Parameter],
        penalty: Callable[[], Tensor] | None,
        config: ResolvedConfig,
        processes: Processes,
    ) -> None:
        self.model, self.penalty, self.config, self.processes = model, penalty, config, processes
        self.state = TrainerState()
        self.weights = [*model.learned.parameters(), *encoder_weights]
        self.average = _clone(self.weights)
        self.best = _clone(self.weights)
        self._untrained = _clone(self.weights) if config.cross_validate else []
        self._encoder_weights = encoder_weights
        self._batches_per_step = config.accumulate * processes.world_size
        self.optimiser = _make_optimiser(model, encoder_weights, config, self._batches_per_step)
        use_scaler = config.precision == "fp16" and bool(encoder_weights)
        self.scaler = torch.amp.GradScaler(processes.device.type, enabled=use_scaler)
        self._time_limit = 60 * (config.max_minutes or math.inf)

        # These are shares of the run. Early stopping waits until nothing is held back any more.
        self._tuned_from = math.inf
        self._settled_from = SETTLED if config.curriculum or config.expert_logs else 0.0
        if encoder_weights and config.tuning_share:
            self._tuned_from = 1 - config.tuning_share
            self._settled_from = max(self._settled_from, self._tuned_from)

    def fit(self, schedule: Schedule, run: "TrainingRun") -> None:
        """Train from the run's checkpoint, if it has one, and leave the best epoch's weights in the model."""
        if run.checkpoint:
            self.load_state_dict(run.checkpoint)
            run.checkpoint = None  # which frees its memory
            say(f"Resuming from step {self.state.step:,}.")
        with closing(run.open_metrics(self.state.rows)) as metrics:
            self._loop(schedule, run, metrics)
        state = self.state
        say(f"Trained for {state.epoch} of at most {self.config.epochs} epochs, and kept epoch {state.best_epoch + 1}.")
        _copy(self.best, self.weights)
        self.model.eval()

    def cross_validate(self, folds: Sequence[Schedule]) -> list[Validation]:
        """After `fit`, train anew on each fold, for as many epochs as were kept. The model ends as it was."""
        results = []
        for schedule in folds:
            _copy(self._untrained, self.weights)
            trainer = Trainer(self.model, [], self.penalty, self.config, self.processes)
            results.append(trainer._fit_fold(schedule, self.state.best_epoch + 1))
        _copy(self.best, self.weights)
        return results

    def _fit_fold(self, schedule: Schedule, epochs: int) -> Validation:
        state, size = self.state, self._batches_per_step
        total_steps = sum(math.ceil(len(epoch) / size) for epoch in schedule.epochs)
        self.model.train()
        with progress("Cross-validating", epochs) as advance:
            for specs in schedule.epochs[:epochs]:
                for first in range(0, len(specs), size):
                    state.batch = first
                    self._step(specs[first : first + size], state.step / total_steps)
                    state.step += 1
                state.epoch += 1
                advance()
        _copy(self.average, self.weights)
        return self.validate(schedule.validation, recompute=False)

    def _loop(self, schedule: Schedule, run: "TrainingRun", metrics: MetricsLog) -> None:
        state, size = self.state, self._batches_per_step
        total_steps = sum(math.ceil(len(epoch) / size) for epoch in schedule.epochs)
        started = run.started - state.seconds
        setup_seconds = time.monotonic() - run.started
        # The last validations and saving need time too. If encoding took it all, training still gets a part.
        allowed_seconds = max(self._time_limit * (1 - 3 * _VALIDATION_TIME) - setup_seconds, 0.2 * self._time_limit)
        last_saved = time.monotonic()
        self.model.train()
        with progress("Training", total_steps) as advance:
            advance(state.step)
            while not state.finished:
                state.seconds = time.monotonic() - started
                done = state.step / total_steps
                if self.config.max_minutes:  # all processes go by the main one's clock
                    time_spent = self.processes.gather((state.seconds - setup_seconds) / allowed_seconds)[0]
                    done = max(done, min(time_spent, 1))

                epoch = schedule.epochs[state.epoch]
                losses = self._step(epoch[state.batch : state.batch + size], done)
                state.step += 1
                state.batch += size
                state.epoch_loss += losses["loss"]
                advance(note=f"epoch {state.epoch + 1}, loss {losses['loss']:.2f}")
                if state.step % _LOGGED_STEPS == 1:
                    self._log(metrics, losses | {"learning_rate": self.optimiser.param_groups[0]["lr"]})

                if state.batch >= len(epoch) or done == 1:
                    self._end_epoch(schedule.validation, metrics)
                    state.finished = done == 1 or state.epoch == self.config.epochs or self._is_out_of_patience()
                if self.processes.is_main_process and time.monotonic() - last_saved >= self.config.checkpoint_seconds:
                    run.save_checkpoint(self.state_dict())
                    last_saved = time.monotonic()

    def _step(self, specs: Sequence[BatchSpec], done: float) -> dict[str, float]:
        """Take one optimiser step on these batches, when the share `done` of the run is over. Return the losses."""
        state = self.state
        tuning = done >= self._tuned_from
        state.tuned_steps += tuning
        for weight in self._encoder_weights:
            weight.requires_grad_(tuning)
        for group in self.optimiser.param_groups:
            age = state.tuned_steps if group.get("encoder") else state.step + 1
            group["lr"] = group["peak"] * min(age / _WARMUP_STEPS, 1, 1.5 * (1 - done))

        own_batches = self.processes.shard(range(len(specs)))
        means: Counter[str] = Counter()
        for index in own_batches:
            # A batch is seeded by its place in the run, so it gets the same noise in any process and after any stop.
            self.processes.seed(self.config.seed, state.epoch, state.batch + index)
            losses = self._losses(specs[index].build(), tuning)
            self.scaler.scale(losses["loss"] / len(specs)).backward()
            values = torch.stack(list(losses.values())) / len(own_batches)
            means.update(dict(zip(losses, values.tolist(), strict=True)))

        self._apply_gradients()
        with torch.no_grad():  # the average reaches back over about a twelfth of the steps so far
            for average, weight in zip(self.average, self.weights, strict=True):
                average.lerp_(weight, 1 / (1 + (state.step + 1) / 12))
        return {"loss": 0.0} | means

    def _losses(self, batch: TrainingBatch, tuning: bool) -> dict[str, Tensor]:
        output = self.model(batch.inputs, batch.choices, recompute=tuning and not self.model.reads_tokens)
        losses = compute_losses(output, batch, self.config.loss)
        if self.penalty:
            losses["ewc"] = self.penalty()
        losses["loss"] = torch.stack([LOSS_WEIGHTS.get(name, 1) * loss for name, loss in losses.items()]).sum()
        return losses

    def _apply_gradients(self) -> None:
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

    def validate(self, specs: list[BatchSpec], recompute: bool) -> Validation:
        return Validation.of(self.model.eval(), specs, recompute, self.processes, _VALIDATION_TIME * self._time_limit)

    def _end_epoch(self, specs: list[BatchSpec], metrics: MetricsLog) -> None:
        state = self.state
        latest = _clone(self.weights)
        _copy(self.average, self.weights)
        validation = self.validate(specs, recompute=state.tuned_steps > 0 and not self.model.reads_tokens)
        _copy(latest, self.weights)
        if not self.config.cross_validate:
            validation = validation.half(chooses_epoch=True)
        if validation.loss < state.best_loss:
            state.best_loss, state.best_epoch = validation.loss, state.epoch
            _copy(self.average, self.best)
        row = {
            "training_loss": state.epoch_loss / math.ceil(state.batch / self._batches_per_step),
            "validation_fit_loss": float(validation.fit_loss.mean()),
            "validation_advantage_explained": validation.explained,
        }
        self._log(metrics, row)
        if not console.is_terminal:  # where there is no bar
            say(f"Epoch {state.epoch + 1}: validation fit loss {row['validation_fit_loss']:.3f}")
        state.epoch += 1
        state.batch, state.epoch_loss = 0, 0.0
        self.model.train()

    def _is_out_of_patience(self) -> bool:
        waiting_since = max(self.state.best_epoch + 1, math.ceil(self._settled_from * self.config.epochs))
        return self.state.epoch - waiting_since >= self.config.patience

    def _log(self, metrics: MetricsLog, values: dict[str, float]) -> None:
        row = {"step": self.state.step, "epoch": self.state.epoch + 1} | values
        self.state.rows.append(row)
        metrics.add(row)

    def state_dict(self) -> dict[str, Any]:
        return {
            "whole_numbers": self.model.encoder.whole_numbers,
            "position": asdict(self.state),
            "weights": [weight.detach() for weight in (*self.weights, *self.average, *self.best)],
            "optimiser": self.optimiser.state_dict(),
            "scaler": self.scaler.state_dict(),
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.state = TrainerState(**saved["position"])
        _copy(saved["weights"], [*self.weights, *self.average, *self.best])
        self.optimiser.load_state_dict(saved["optimiser"])
        self.scaler.load_state_dict(saved["scaler"])


def _make_optimiser(
    model: PairModel, encoder_weights: list[nn.Parameter], config: ResolvedConfig, batches_per_step: int
) -> WhitenedAdamW:
    pace = math.sqrt(min(batches_per_step, 4))  # steps of several batches are fewer and surer, and so longer
    weight_decay = config.weight_decay
    if config.is_update:
        pace *= _UPDATE_PACE
        weight_decay = 0  # it would wear away whatever the new logs do not use
    rate = pace * config.learning_rate

    small, matrices, embeddings = [], [], []
    for name, weight in model.learned.named_parameters():
        if name.endswith(".grams"):
            embeddings.append(weight)
        elif weight.ndim == 2 and min(weight.shape) >= 128:
            matrices.append(weight)
        else:
            small.append(weight)
    groups: list[dict[str, Any]] = [
        {"params": small, "peak": rate},
        {"params": matrices, "peak": 4 * rate, "whiten": True},
        {"params": embeddings, "peak": 4 * rate},  # each row is met only now and then
        {"params": encoder_weights, "peak": pace * (config.encoder_learning_rate or 0), "encoder": True},
    ]
    return WhitenedAdamW([group for group in groups if group["params"]], rate, weight_decay)


def _clone(weights: Sequence[Tensor]) -> list[Tensor]:
    return [weight.detach().clone() for weight in weights]


@torch.no_grad()
def _copy(sources: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
    for source, target in zip(sources, targets, strict=True):
        target.copy_(source)


class TrainingRun:
    """This is a run's place in its output folder: which checkpoint is its own, and how its model gets there.

    A run is named by a hash of its logs and settings, so it never meets, or replaces, the checkpoint of another.
    Only the main process touches the folder, and the others wait for it.
    """

    def __init__(self, output: str | Path, config: TrainConfig, processes: Processes) -> None:
        self.output = OutputFolder(output, MODEL_FOLDER)
        self.started = time.monotonic()
        self.name = ""
        self.checkpoint: dict[str, Any] | None = None
        self._config, self._processes = config, processes
        self._origin = ""

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Lock the output. A bad output or tracker is refused here, before anything slow."""
        config = self._config
        with ExitStack() as stack:
            self._processes.run_on_main(lambda: stack.enter_context(self.output.locked()))
            self._processes.run_on_main(lambda: self.output.check_free(config.overwrite or config.resume))
            tracker_classes(config.tracker)
            yield

    def open(self, sources: Sequence[Source], ratings: Ratings, origin: str) -> Summary | None:
        """Name the run, and read its checkpoint. With --resume, return its summary if it has finished already.

        `origin` tells apart the models that an update may have started from under one name.
        """
        self.name = run_name(sources, ratings, self._config, self._processes.world_size)
        self._origin = origin
        if self._config.resume and (summary := self._processes.run_on_main(self._finished)):
            return summary
        self.checkpoint = self._processes.run_on_main(self._read_checkpoint)
        return None

    @property
    def whole_numbers(self) -> bool:
        """A run goes on hashing numbers as it began, which for a checkpoint that does not say is digit by digit."""
        return self.checkpoint is None or self.checkpoint.get("whole_numbers", False)

    def save_checkpoint(self, state: dict[str, Any]) -> None:
        save_checkpoint(self._workspace / _CHECKPOINT, {"origin": self._origin} | state)

    def open_metrics(self, rows: list[dict[str, float]]) -> MetricsLog:
        return MetricsLog(self._workspace if self._processes.is_main_process else None, rows, self._config.tracker)

    def publish(self, write: Callable[[Path], None]) -> None:
        """Have `write` fill a folder with the model, whose files then replace those of the output."""

        def publish_on_main() -> None:
            with self.output.publish(self.name) as draft:
                write(draft)
                shutil.copy(self._workspace / METRICS, draft)
                if (self._workspace / TRACKERS).is_dir():
                    shutil.copytree(self._workspace / TRACKERS, draft / TRACKERS)

        self._processes.run_on_main(publish_on_main)

    @property
    def _workspace(self) -> Path:
        return self.output.workspace(self.name)

    def _finished(self) -> Summary | None:
        if self.output.holds_result():
            summary = read_summary(self.output.path)
            if summary.run == self.name:
                return summary
            if self.name not in self.output.checkpointed_runs():  # or else the run was begun with permission
                self.output.check_free(self._config.overwrite)
        return None

    def _read_checkpoint(self) -> dict[str, Any] | None:
        runs = self.output.checkpointed_runs()
        if self.name not in runs:
            if runs and self._config.resume:
                raise PairError(
                    f"The unfinished run in {self.output.path} had other logs, settings or processes. Repeat its "
                    "command, or leave out --resume to start anew."
                )
            return None
        path = self._workspace / _CHECKPOINT
        state = load_checkpoint(path)
        if state["origin"] != self._origin:
            raise PairError(f"The --from model has changed since {path} was saved. Delete that to start anew.")
        return state


def run_name(sources: Sequence[Source], ratings: Ratings, config: TrainConfig, world_size: int) -> str:
    """Hash all that decides the model. The settings count as they were given, before any default is resolved."""
    given = config.model_dump(mode="json")
    settings = {name: given[name] for name in _ALWAYS_HASHED.split()}
    settings |= config.model_dump(mode="json", exclude=_NOT_HASHED, exclude_defaults=True)
    settings["accumulate"] *= world_size  # two processes take the steps that one takes with --accumulate 2
    digest = xxh3_64(repr((settings, ratings)).encode())
    for source in sources:
        logs = source.turns.logs
        for values in (logs.digests, logs.clusters, logs.splits.astype("U2"), source.rewards, source.turns.given):
            digest.update(values.tobytes())
        if config.label_field:
            for dialogue in logs:
                digest.update(repr([message.labels for message in dialogue.messages]).encode())
    return digest.hexdigest()
