"""Which batches each epoch has: expert logs first, easy turns first, and old logs among the new."""

import math
from collections.abc import Sequence
from itertools import chain, count, islice

import numpy as np

from pair_agent.reward.config import TrainConfig
from pair_agent.reward.training.sampler import Lesson, Sampler

SETTLED = 0.5
"""The share of training after which neither a progressive schedule nor a curriculum holds anything back."""
_EXPERTS_ALONE = 0.1


def plan_epochs(samplers: Sequence[Sampler], stockness: float, config: TrainConfig) -> list[list[Lesson]]:
    by_purpose = {sampler.course.purpose: sampler for sampler in samplers}
    main, expert, replay = by_purpose["main"], by_purpose.get("expert"), by_purpose.get("replay")
    actions = main.actions + (expert.actions if expert else 0)
    # Varied logs are soon learned by heart. Stock phrases are disguised anew in each pass, and so bear more passes.
    most = int(np.clip(round(1300 / math.sqrt(actions)), 3, 30))
    epochs = config.epochs or min(most, max(5, round((520 + 780 * stockness) / math.sqrt(actions))))
    rehearsals = chain.from_iterable(replay.plan(turn) for turn in count()) if replay else iter(())
    plans = []
    for epoch in range(epochs):
        rng = np.random.default_rng([config.seed, epoch, 1])
        ease = max(0.0, 1 - epoch / (SETTLED * epochs)) if config.curriculum and epochs > 1 else 0.0
        lessons = main.plan(epoch, ease)
        others = [*islice(rehearsals, math.ceil(config.replay_ratio * len(lessons)))]
        if others := others + (expert.plan(epoch, ease) if expert else []):
            lessons += others
            lessons = [lessons[index] for index in rng.permutation(len(lessons))]
        if expert:
            done = (epoch + np.arange(1, len(lessons) + 1) / len(lessons)) / epochs
            admitted = rng.random(len(lessons)) < np.interp(done, (_EXPERTS_ALONE, SETTLED), (0, 1))
            lessons = [
                lesson for lesson, may in zip(lessons, admitted, strict=True) if may or lesson.sampler is not main
            ]
        plans.append(lessons)
    return plans
