"""`pair train`: from logs or triples to a model folder. `_train` is the whole algorithm."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from pair_agent.logs.corpus import Logs
from pair_agent.logs.ratings import judges_of, read_ratings, with_judged_outcomes
from pair_agent.processes import Processes
from pair_agent.progress import say
from pair_agent.reward.advantages import Purpose, Source, estimate_advantages, read_source, with_ratings
from pair_agent.reward.call_model import CallModel, fit_call_model
from pair_agent.reward.config import ResolvedConfig, TrainConfig
from pair_agent.reward.data import Classes, Turns, VectorCache, Veto, encode, find_labels, read_turns
from pair_agent.reward.defaults import check_readable, load_encoder, resolve_defaults
from pair_agent.reward.encoder import PRECISIONS, TextEncoder, tuned
from pair_agent.reward.io import (
    CARD,
    Summary,
    Weights,
    has_own_readme,
    model_card,
    save_importance,
    save_model,
    save_seen,
    write_summary,
)
from pair_agent.reward.layers import build_vocabulary
from pair_agent.reward.meaning import MeaningCheck
from pair_agent.reward.model import ModelConfig, PairModel, TurnWiseNetwork
from pair_agent.reward.regression import FOLDS, Evidence
from pair_agent.reward.sampler import EncodedDataset, Schedule, make_negatives, plan_batches, plan_folds
from pair_agent.reward.text import TextTable
from pair_agent.reward.trainer import Trainer, TrainingRun
from pair_agent.reward.update import WarmStart, measure_importance
from pair_agent.reward.validation import Validation
from pair_agent.runs import SETTINGS

_VOCABULARY_TEXTS = 150_000
_NOVELTY_TEXTS, _TUNED_NOVELTY_TEXTS = 20_000, 3000


class Trained(NamedTuple):
    summary: Summary
    logs: Logs
    config: ResolvedConfig


def train(sources: Any, output: str | Path, config: TrainConfig | None = None, alone: bool = False) -> Summary:
    """Train on anything that `load_logs` reads, and write the model to the folder `output`.

    Under `accelerate launch` every process must call it, unless `alone` has one of them train by itself.
    """
    config = config or TrainConfig()
    processes = Processes.single(config.device) if alone else Processes.from_launcher(config.device)
    return train_with(processes, sources, output, config).summary


def train_with(processes: Processes, logs: Any, output: str | Path, config: TrainConfig) -> Trained:
    """Train as `train` does, and also return the logs that were read and the settings that were chosen."""
    processes.check_all_can_read(logs)
    run = TrainingRun(output, config, processes)
    with run.claimed(), torch.random.fork_rng([processes.device] if processes.device.type == "cuda" else []):
        return _train(logs, config, run, processes)


def _train(logs: Any, given: TrainConfig, run: TrainingRun, processes: Processes) -> Trained:
    # 1. Load the logs, and the model to start from.
    base = WarmStart.load(given.start_from) if given.start_from else None
    given = base.inherit(given) if base else given
    sources = _load_sources(logs, given)
    finished = run.open(sources, origin=base.digest if base else "")

    # 2. Resolve the settings that depend on the logs.
    config = resolve_defaults(given, sources, processes.device)
    if finished:
        say("This run has already finished.")
        return Trained(finished, sources[0].turns.logs, config)
    classes, veto = find_labels([source.turns.logs for source in sources], config, base.known_labels if base else None)

    # 3. Make negatives, and encode each distinct text once. 4. Estimate each action's advantage.
    torch.manual_seed(config.seed)
    encoder = _prepare_encoder(sources[0].turns.logs, base, config, processes.device)
    encoder.whole_numbers = run.whole_numbers
    meaning = _meaning_check(base) if config.meaning_check else None
    cache = VectorCache(encoder, config.cache_dir, processes)
    datasets = []
    for source in sources:
        negatives = make_negatives(source.turns, config.seed)
        encoded = encode(source.turns, cache, negatives.messages, with_tokens=config.needs_tokens)
        advantages = estimate_advantages(source, encoded, config)
        if source.purpose == "main":
            advantages = with_ratings(source.turns, advantages, config.ratings)
        datasets.append(EncodedDataset.of(source, encoded, negatives, advantages, classes, config))

    # 5. Fit the network, and the model of tool calls.
    rng = np.random.default_rng(config.seed)
    model, novelty_texts = _build_model(encoder, datasets, classes, veto, base, config, rng)
    schedule = plan_batches(datasets, config, processes.device, rng)
    with tuned(encoder, config.tuning, config.lora_rank) as encoder_weights:
        model.to(processes.device)
        ewc = None
        if base and config.is_update and config.ewc:
            ewc = base.ewc_penalty(model, encoder_weights, schedule.earlier, config.ewc)
        trainer = Trainer(model, encoder_weights, ewc, config, processes)
        untrained = deepcopy(model.learned.state_dict()) if config.cross_validate else {}
        trainer.fit(schedule, run)
    earlier_calls = base.earlier_calls(config.is_update) if base else CallModel.empty()
    model.calls, evidence = fit_call_model([source.turns for source in sources], earlier_calls, config.seed)
    model.meaning = meaning and meaning.to(processes.device)

    # 6. Calibrate the score on held-out dialogues.
    torch.manual_seed(config.seed)
    _fit_novelty(model, novelty_texts, datasets, base, config)
    validation = trainer.validate(schedule.validation, recompute=config.tunes_encoder)
    judge = _judge(trainer, validation, datasets, untrained)
    evidence = (judge.evidence() if judge else {}) | evidence
    _calibrate(model, validation, judge, evidence.get("outcome"), datasets, base, config)

    # 7. Save.
    summary = _summarise(model, validation, evidence, datasets, base, config, config.description or _file_names(logs))
    run.publish(lambda folder: _save(folder, trainer, summary, schedule, sources, base, run))
    return Trained(summary, sources[0].turns.logs, config)


def _load_sources(logs: Any, config: TrainConfig) -> list[Source]:
    read_ratings(config.ratings)  # a bad sheet is refused before the logs are read
    sources = [_load_source("main", logs, config)]
    if config.expert_logs:
        say("The expert logs:")
        no_outcomes = dict.fromkeys(("outcome_field", "outcome_file", "turn_reward_field"))
        sources.append(
            _load_source("expert", config.expert_logs, config.model_copy(update={"expert": True} | no_outcomes))
        )
    if config.replay:
        say("The replay logs:")
        sources.append(_load_source("replay", config.replay, config.model_copy(update={"expert": True})))
    return sources


def _load_source(purpose: Purpose, logs: Any, config: TrainConfig) -> Source:
    turns = _with_validation(read_turns(logs, config))
    if purpose == "main":
        turns = replace(turns, logs=with_judged_outcomes(turns.logs, config.ratings))
    return read_source(purpose, turns, config)


def _with_validation(turns: Turns) -> Turns:
    """Early stopping and calibration need held-out dialogues, which a file with its own splits may not have."""
    if len(turns.split("validation")):
        return turns
    training = turns.split("train")
    taken = training[turns.logs.clusters[training] // FOLDS % 10 == 0]
    if 0 < len(taken) < len(training):
        splits = turns.logs.splits.astype("U10")
        splits[taken] = "validation"
        say(f"There is no validation split, so {len(taken):,} training dialogues are held out as one.")
        return replace(turns, logs=replace(turns.logs, splits=splits))
    say("There are too few dialogues to hold any out, so there is no early stopping and no advantage.")
    return turns


def _prepare_encoder(logs: Logs, base: WarmStart | None, config: ResolvedConfig, device: torch.device) -> TextEncoder:
    if base:
        encoder = base.model.encoder
        check_readable(logs, encoder, config.encoder)
    else:
        encoder = load_encoder(config, logs)
        if config.separate_encoders:
            encoder.action_backbone = deepcopy(encoder.backbone)
    encoder.precision = PRECISIONS[config.precision]
    return encoder.to(device)


def _meaning_check(base: WarmStart | None) -> MeaningCheck:
    """An update keeps its model's check, which needs no network and leaves that part of the scores as it was."""
    return base.model.meaning if base and base.model.meaning else MeaningCheck.pretrained()


def _build_model(
    encoder: TextEncoder,
    datasets: Sequence[EncodedDataset],
    classes: Classes,
    veto: Veto,
    base: WarmStart | None,
    config: ResolvedConfig,
    rng: np.random.Generator,
) -> tuple[PairModel, TextTable]:
    """Return a model with the training texts' vocabulary, and a sample of those texts to fit its novelty on."""
    per_dataset = _VOCABULARY_TEXTS // len(datasets)
    tables = [each.encoded.table.take(each.encoded.training_rows(per_dataset, rng)) for each in datasets]
    texts = TextTable.concatenate(tables)
    shape = config.model_dump(include=set(ModelConfig.model_fields))
    shape.update(labels=classes, vocabulary_size=0)
    if config.architecture == "turn-wise":
        hashes, rarities = build_vocabulary(texts)
        if base:
            hashes, rarities = base.extend_vocabulary(hashes, rarities)
        shape["vocabulary_size"] = len(hashes)
    model = PairModel(encoder, ModelConfig(**shape), veto, config.dropout)
    if isinstance(model.network, TurnWiseNetwork):
        model.network.turns.adapt(texts, hashes, rarities)
        model.network.turns.input_noise = config.input_noise or 0.0
    if base:
        base.copy_weights_to(model)
    novelty_texts = _TUNED_NOVELTY_TEXTS if config.tunes_encoder else _NOVELTY_TEXTS
    return model, texts.take(rng.permutation(len(texts))[:novelty_texts])


def _fit_novelty(
    model: PairModel,
    texts: TextTable,
    datasets: Sequence[EncodedDataset],
    base: WarmStart | None,
    config: ResolvedConfig,
) -> None:
    vectors = model.encoder(texts.tokens) if config.tunes_encoder else torch.from_numpy(texts.vectors)
    kept = 0.0
    if base and config.is_update:  # what was familiar stays so
        new = _count_new(datasets, "train")
        kept = max(0.5, 1 - new / (new + base.summary.training_dialogues))
    model.novelty.fit(vectors, kept)


def _judge(
    trainer: Trainer, validation: Validation, datasets: Sequence[EncodedDataset], untrained: Weights
) -> Validation | None:
    """Return results on groups whose outcomes neither trained the network nor chose its epoch, if there are any."""
    model, config, processes = trainer.model, trainer.config, trainer.processes
    if not config.cross_validate:
        return validation.half(chooses_epoch=False) if _count_new(datasets, "validation") else None
    trained, folds = deepcopy(model.learned.state_dict()), []
    for schedule in plan_folds(datasets, config, processes.device):
        model.learned.load_state_dict(untrained)
        fold_trainer = Trainer(model, [], trainer.penalty, config, processes)
        folds.append(fold_trainer.fit_fold(schedule, trainer.state.best_epoch + 1))
    model.learned.load_state_dict(trained)
    return Validation.pooled(folds, like=validation) if folds else None


def _calibrate(
    model: PairModel,
    validation: Validation,
    judge: Validation | None,
    of_outcomes: Evidence | None,
    datasets: Sequence[EncodedDataset],
    base: WarmStart | None,
    config: ResolvedConfig,
) -> None:
    """Set all the numbers of the score's formula, and the quantiles of the score."""
    advantages = next((each.advantages for each in datasets if each.advantages.scale), datasets[0].advantages)
    model.calibration = validation.calibrate(advantages, judge)
    validation.calibrate_whole_score(model, datasets[0].turns, of_outcomes)
    if base and config.is_update and not config.replay:  # with replay, the validation has covered the old logs too
        held_out = _count_new(datasets, "validation")
        with_outcomes = validation.dialogues_with_outcomes if held_out else 0
        model.calibration = base.blend_calibration(model.calibration, held_out, with_outcomes)
        if held_out < base.summary.validation_dialogues:
            model.score_quantiles = base.model.score_quantiles


def _summarise(
    model: PairModel,
    validation: Validation,
    evidence: dict[str, Evidence],
    datasets: Sequence[EncodedDataset],
    base: WarmStart | None,
    config: ResolvedConfig,
    description: str,
) -> Summary:
    before = base.summary if base and config.is_update else Summary(config.encoder, 0, 0, None, None)
    held_out = _count_new(datasets, "validation")
    if judges := judges_of(config.ratings):
        description += f", with labels by the model {', '.join(judges)}"
    descriptions = dict.fromkeys(filter(None, [before.trained_on, description]))
    return Summary(
        encoder=config.encoder,
        training_dialogues=before.training_dialogues + _count_new(datasets, "train"),
        validation_dialogues=before.validation_dialogues + held_out,
        selection=float(validation.selection.mean()) if held_out and len(validation.selection) else None,
        trust=model.calibration.trust if model.calibration.advantage_scale else None,
        trained_on="; then ".join(descriptions),
        labels=validation.label_accuracies(model.config.labels) if held_out else {},
        evidence=evidence,
        fit_weight=model.calibration.fit_weight,
    )


def _save(
    folder: Path,
    trainer: Trainer,
    summary: Summary,
    schedule: Schedule,
    sources: Sequence[Source],
    base: WarmStart | None,
    run: TrainingRun,
) -> None:
    model, config = trainer.model, trainer.config
    save_importance(measure_importance(model, schedule.epochs[-1], config.tunes_encoder, base), folder)
    save_model(model.cpu(), folder)
    save_seen(folder, [source.turns.logs for source in sources], base.folder if base else None)
    config.save(folder / SETTINGS)
    epochs = [row for row in trainer.state.rows if "training_loss" in row]
    write_summary(summary, folder, run=run.name, epochs=epochs)
    if not has_own_readme(run.output.path):
        (folder / CARD).write_text(model_card(summary, model, config.tuning), encoding="utf-8", errors="replace")


def _count_new(datasets: Sequence[EncodedDataset], split: str) -> int:
    """Count a split's dialogues, but for replayed ones, which the earlier model has counted."""
    return sum(len(dataset.turns.split(split)) for dataset in datasets if dataset.purpose != "replay")


def _file_names(logs: Any) -> str:
    given = logs if isinstance(logs, list | tuple) else [logs]
    names = [Path(source).name for source in given[:4] if isinstance(source, str | Path) and str(source) != "-"]
    first_three = ", ".join(filter(None, names[:3]))
    return f"{first_three} and more" if names[3:] else first_three or "logs without a name"
