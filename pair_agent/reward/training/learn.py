"""From logs that have been read to a trained and calibrated model."""

from collections.abc import Sequence
from contextlib import closing
from copy import deepcopy
from dataclasses import dataclass

import numpy as np
import torch

from pair_agent.processes import Processes
from pair_agent.progress import say
from pair_agent.reward.cache import VectorCache
from pair_agent.reward.config import TrainConfig
from pair_agent.reward.encoder import TextEncoder
from pair_agent.reward.labels import find_classes, find_vetoes
from pair_agent.reward.language import check_readable, choose_encoder
from pair_agent.reward.model import NETWORKS, PairModel, Veto
from pair_agent.reward.networks.base import Design
from pair_agent.reward.networks.turn_encoder import vocabulary_of
from pair_agent.reward.networks.turn_wise import TurnWise
from pair_agent.reward.texts import TextTable
from pair_agent.reward.training.course import Course, Source
from pair_agent.reward.training.importance import Importance, measure, protection
from pair_agent.reward.training.loop import Trainer
from pair_agent.reward.training.metrics import Metrics
from pair_agent.reward.training.sampler import Lesson, Sampler, Sizes
from pair_agent.reward.training.schedule import plan_epochs
from pair_agent.reward.training.summary import Summary
from pair_agent.reward.training.tuning import tuned
from pair_agent.reward.training.update import Base
from pair_agent.reward.training.validation import Validation
from pair_agent.reward.training.workspace import Workspace

_VALIDATION_DIALOGUES = {"turn-wise": 1000, "flat": 300, "cross": 100}
_VOCABULARY_TEXTS, _NOVELTY_TEXTS, _TUNED_NOVELTY_TEXTS = 150_000, 20_000, 3000
_PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, None: None}


@dataclass(frozen=True)
class Learned:
    model: PairModel
    summary: Summary
    importance: Importance
    metrics: list[dict[str, float]]


def learn(
    sources: Sequence[Source],
    base: Base | None,
    config: TrainConfig,
    processes: Processes,
    workspace: Workspace,
    started: float,
) -> Learned:
    """The first source is the main one."""
    state = processes.run_on_main(lambda: workspace.open(config.resume))
    torch.manual_seed(config.seed)
    name, encoder, design, veto = _outline(sources, base, config)
    tuning, reads_tokens = config.tuning_for(design.architecture), NETWORKS[design.architecture].reads_tokens
    encoder.precision = _PRECISIONS[config.precision]
    cache = VectorCache(encoder.to(processes.device), config.cache_dir, processes)
    courses = [
        Course.of(source, cache, design.labels, reads_tokens or tuning != "frozen", config) for source in sources
    ]

    rng = np.random.default_rng(config.seed)
    tables = [c.encoded.table.take(c.encoded.training_rows(_VOCABULARY_TEXTS // len(courses), rng)) for c in courses]
    sample = TextTable.joined(tables)
    model, kept = _new_model(encoder, design, veto, sample, base, config)
    familiar = sample.take(
        rng.permutation(len(sample))[: _NOVELTY_TEXTS if tuning == "frozen" else _TUNED_NOVELTY_TEXTS]
    )
    sizes, check_sizes = _sizes(courses, design, config, processes)
    samplers = [Sampler(c, c.turns.split("train"), sizes, config.seed) for c in courses]
    plans = plan_epochs(samplers, sample.stockness, config)
    del tables, sample
    checks = _checks(courses, design, check_sizes, rng, config.seed)

    with tuned(encoder, tuning, config.lora_rank) as encoder_weights:
        model.to(processes.device)
        earlier = next((s for s in samplers if s.course.purpose == "replay"), samplers[0]).plan(0) if base else []
        penalty = protection(model, encoder_weights, kept, earlier, config.ewc) if base and config.ewc else None
        trainer = Trainer(model, encoder_weights, penalty, config, processes)
        if state:
            trainer.load_state_dict(state)
            say(f"Resuming from step {trainer.at.step:,}.")
        with closing(
            Metrics(workspace.folder if processes.is_main_process else None, config.tracker, trainer.at.rows)
        ) as metrics:
            trainer.fit(plans, checks, workspace, metrics, started)

    torch.manual_seed(config.seed)
    afresh, before = tuning != "frozen", base.summary if base else Summary(name, 0, 0, None, None)
    vectors = encoder(familiar.tokens) if afresh else torch.from_numpy(familiar.vectors)
    new = [course for course in courses if course.purpose != "replay"]
    trained, held_out = (sum(len(c.turns.split(split)) for c in new) for split in ("train", "validation"))
    model.novelty.adapt(vectors, kept=max(0.5, 1 - trained / (trained + before.training_dialogues)) if base else 0)
    validation = trainer.validate(checks, afresh)
    advantages = next((course.advantages for course in courses if course.advantages.scale), courses[0].advantages)
    model.calibration = validation.calibration(advantages, held_out > 0)
    if base and not config.replay:  # with it, the validation has covered the old logs too
        with_outcomes = len(np.unique(validation.dialogues[np.isfinite(validation.surprises)])) * (held_out > 0)
        model.calibration = base.calibration(model.calibration, held_out, with_outcomes)
    importance = measure(model, plans[-1], afresh and not reads_tokens) if processes.is_main_process else {}
    summary = Summary(
        name,
        before.training_dialogues + trained,
        before.validation_dialogues + held_out,
        float(validation.selection.mean()) if held_out and len(validation.selection) else None,
        model.calibration.trust if model.calibration.advantage_scale else None,
        before.trained_on,
        _label_accuracies(validation, design) if held_out else {},
    )
    return Learned(model, summary, {n: f.cpu() + kept.get(n, 0) for n, f in importance.items()}, trainer.at.rows)


def _outline(
    sources: Sequence[Source], base: Base | None, config: TrainConfig
) -> tuple[str, TextEncoder, Design, Veto]:
    """All that can be settled, and refused, before anything slow."""
    given = Design(**config.model_dump(include=set(Design.model_fields)), vocabulary_size=0)
    design = base.model.design if base else given
    classes = design.labels
    for source in sources:
        classes = find_classes(source.turns.logs, config.label_field, classes)
    vetoes = find_vetoes(classes, config, base.model.veto.classes if base else {})
    inherited = base and "veto_threshold" not in config.model_fields_set
    veto = Veto(classes=vetoes, threshold=base.model.veto.threshold if base and inherited else config.veto_threshold)
    if base:
        name, encoder = base.summary.encoder, base.model.encoder
        check_readable(sources[0].turns.logs, encoder, name)
    else:
        name, encoder = choose_encoder(sources[0].turns.logs, config)
        encoder.action_backbone = deepcopy(encoder.backbone) if design.separate_encoders else None
    return name, encoder, design.model_copy(update={"labels": classes}), veto


def _new_model(
    encoder: TextEncoder, design: Design, veto: Veto, sample: TextTable, base: Base | None, config: TrainConfig
) -> tuple[PairModel, Importance]:
    if design.architecture == "turn-wise":
        hashes, rarities = base.vocabulary(*vocabulary_of(sample)) if base else vocabulary_of(sample)
        design = design.model_copy(update={"vocabulary_size": len(hashes)})
    model = PairModel(encoder, design, veto, config.dropout)
    if isinstance(model.network, TurnWise):
        model.network.turns.adapt(sample, hashes, rarities)
    return model, base.hand_over(model) if base else {}


def _sizes(courses: Sequence[Course], design: Design, config: TrainConfig, processes: Processes) -> tuple[Sizes, Sizes]:
    """Of batches for training, and for validation."""
    if design.architecture == "turn-wise":
        # Small logs need small steps, or an epoch would have too few of them.
        actions = sum(len(course.turns.actions) for course in courses)
        return Sizes(config.batch_actions or int(np.clip(actions // 300, 48, 128))), Sizes(160)
    cross, gpu = design.architecture == "cross", processes.device.type != "cpu"
    size = config.batch_actions or (8 if cross else 24) * (4 if gpu else 1)
    return Sizes(size, 2 * size, cross * (7 if gpu else 3)), Sizes(size, 2 * size, cross * 15)


def _checks(
    courses: Sequence[Course], design: Design, sizes: Sizes, rng: np.random.Generator, seed: int
) -> list[Lesson]:
    """The validation batches: held-out dialogues, those with targets first, or else some that are trained on."""
    lessons = []
    split = "validation" if any(len(course.turns.split("validation")) for course in courses) else "train"
    for course in courses:
        if len(dialogues := rng.permutation(course.turns.split(split))):
            targeted = np.logical_or.reduceat(np.isfinite(course.advantages.targets), course.turns.action_starts[:-1])
            dialogues = dialogues[np.argsort(~targeted[dialogues], kind="stable")]
            lessons += Sampler(
                course, np.sort(dialogues[: _VALIDATION_DIALOGUES[design.architecture]]), sizes, seed
            ).plan(0)
    return [lessons[index] for index in rng.permutation(len(lessons))]


def _label_accuracies(validation: Validation, design: Design) -> dict[str, float]:
    columns = zip(design.labels, validation.label_hits.T, strict=True)
    return {name: float(np.nanmean(hits)) for name, hits in columns if np.isfinite(hits).any()}
