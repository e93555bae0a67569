"""Train the meaning check's adapter on the scenes, and on near misses of real dialogues."""

import random
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import peft
import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn import functional
from torch.optim.lr_scheduler import LambdaLR

from pair_agent.dialogue import Dialogue
from pair_agent.progress import say
from pair_agent.reward.encoder import has_fast_bf16
from pair_agent.reward.meaning import CONTEXT_MESSAGES, MeaningCheck, Row
from pair_agent.reward.near_misses import KINDS, NearMiss, sample_near_misses
from recipes.starter.scenes import Example, read_scenes

EPOCHS, LEARNING_RATE, TOOL_LEARNING_RATE, WARMUP_STEPS = 2, 8e-4, 3e-4, 30
RANK, LORA_SCALE = 16, 2
BATCH_TOKENS = 1300
_UNLABELLED_WEIGHT = 0.4
_FIRST_KINDS = [kind for kind in KINDS if kind != "giving_up"]
NEAR_MISSES_PER_KIND = {"sgd": 40, "star": 15, "taubench": 16}
CONSENT_CASES = 110
"""Real agents ask for consent at length, which no scene does, so tau-bench gives this many more such cases."""
SELECTION_CASES = {"sgd": 900, "star": 200}
"""In these, a logged reply meets three from similar dialogues. Each epoch draws all cases from the corpora anew."""

TOOL_CASES = {"consent": 220, "stalling": 170, "false_success": 80, "invented_value": 30, "corrected_value": 30}
ENDING_CASES = {"sgd": 200, "star": 80}
TOOL_SCENES = 900
"""A last, short stage dwells on when to call a tool, and when to end. Some scenes keep the rest fresh."""

Label = bool | None
"""None is a reply that is probably worse than the sound ones, but may well have no flaw."""
Scene = list[tuple[Row, list[Label]]]
"""A scene's variants stay in one batch, so that their shared wording cancels out of the gradient."""


def train_meaning_check(corpora: dict[str, Sequence[Dialogue]], output: Path) -> None:
    torch.manual_seed(0)
    check = _with_adapter(MeaningCheck.load(dtype=torch.float32))
    written = [_tokenise(check, scene) for scene in read_scenes()]
    epochs = []
    for epoch in range(EPOCHS):
        logged = [*_near_miss_examples(corpora, epoch), *_selection_examples(corpora, epoch)]
        epochs.append(_batches(written + [_tokenise(check, [example]) for example in logged], epoch))
    _fit(check, epochs, LEARNING_RATE)
    _fit(check, [_tool_stage(check, written, corpora)], TOOL_LEARNING_RATE)
    _save_adapter(check, output)


def _fit(check: MeaningCheck, epochs: list[list[Scene]], learning_rate: float) -> None:
    weights = [weight for weight in check.parameters() if weight.requires_grad]
    optimiser = torch.optim.AdamW(weights, learning_rate, betas=(0.9, 0.98), fused=True)
    steps = sum(map(len, epochs))
    schedule = LambdaLR(optimiser, lambda step: min((step + 1) / WARMUP_STEPS, 1 - step / steps))
    for batches in epochs:
        total = 0.0
        for batch in batches:
            loss = _loss(check, batch)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(weights, 1)
            optimiser.step()
            optimiser.zero_grad()
            schedule.step()
            total += loss.item()
        say(f"Meaning check: {len(batches)} steps, with a mean loss of {total / len(batches):.3f}")


def _tool_stage(check: MeaningCheck, written: list[Scene], corpora: dict[str, Sequence[Dialogue]]) -> list[Scene]:
    misses = []
    for seed, (kind, count) in enumerate(TOOL_CASES.items(), EPOCHS):
        misses += sample_near_misses(corpora["taubench"], count, seed, for_test=False, kinds=[kind])
    for name, count in ENDING_CASES.items():
        misses += sample_near_misses(corpora[name][::5], count, EPOCHS, for_test=False, kinds=["giving_up"])
    logged = [*_examples_of(misses), *islice(_selection_examples(corpora, EPOCHS), 250)]
    scenes = random.Random(EPOCHS).sample(written, TOOL_SCENES)
    return _batches(scenes + [_tokenise(check, [example]) for example in logged], EPOCHS)


def _with_adapter(check: MeaningCheck) -> MeaningCheck:
    lora = peft.LoraConfig(r=RANK, lora_alpha=LORA_SCALE * RANK, target_modules=r".*layer\.\d+\..*(_proj|dense)")
    peft.inject_adapter_in_model(lora, check.backbone)
    torch.nn.init.zeros_(check.head.weight)
    if has_fast_bf16(torch.device("cpu")):  # autocast would convert the frozen weights again at every step
        for name, weight in check.backbone.named_parameters():
            if "base_layer" in name:
                weight.data = weight.bfloat16()
    return check


def _near_miss_examples(corpora: dict[str, Sequence[Dialogue]], seed: int) -> Iterator[Example]:
    misses = sample_near_misses(corpora["taubench"], CONSENT_CASES, seed, for_test=False, kinds=["consent"])
    for name, count in NEAR_MISSES_PER_KIND.items():
        dialogues = random.Random(seed).sample(list(corpora[name]), min(1000, len(corpora[name])))
        misses += sample_near_misses(dialogues, count, seed, for_test=False, kinds=_FIRST_KINDS)
    return _examples_of(misses)


def _examples_of(misses: list[NearMiss]) -> Iterator[Example]:
    for miss in misses:
        # The check sees only the last few messages, so it cannot know what was never said in a long dialogue.
        if miss.kind != "invented_value" or len(miss.prefix) <= CONTEXT_MESSAGES:
            yield Example(list(miss.prefix), [miss.good, miss.bad], [True, False])


def _selection_examples(corpora: dict[str, Sequence[Dialogue]], seed: int) -> Iterator[Example]:
    """Neighbours in these corpora mostly share a topic, so the other replies come from them."""
    rng = random.Random(seed)
    for name, count in SELECTION_CASES.items():
        dialogues = corpora[name]
        for number in rng.sample(range(3, len(dialogues)), count):
            index = rng.choice(dialogues[number].actions)
            *prefix, logged = dialogues[number].messages[: index + 1]
            others = [other.messages[rng.choice(other.actions)] for other in dialogues[number - 3 : number]]
            others = [other for other in others if other.text != logged.text]
            yield Example(prefix, [logged, *others], [True] + [None] * len(others))


def _tokenise(check: MeaningCheck, variants: list[Example]) -> Scene:
    scene = []
    for prefix, replies, sound in variants:
        labels = iter(sound)
        scene += [(row, [next(labels) for _ in range(row.segments[-1])]) for row in check.rows(prefix, replies)]
    return scene


def _batches(scenes: list[Scene], seed: int) -> list[Scene]:
    """Batch scenes of similar length, in random order."""
    rng = random.Random(seed)
    batches: list[Scene] = [[]]
    for scene in sorted(scenes, key=lambda scene: len(scene[0][0].ids) * rng.uniform(1, 1.1)):
        if len(batches[-1]) * len(scene[0][0].ids) > BATCH_TOKENS:
            batches.append([])
        batches[-1] += scene
    rng.shuffle(batches)
    return batches


def _loss(check: MeaningCheck, batch: Scene) -> Tensor:
    """Each labelled reply is classified, and each sound reply must also beat the others of its row."""
    with torch.autocast("cpu", torch.bfloat16, enabled=has_fast_bf16(torch.device("cpu"))):
        logits = check([row for row, _ in batch])
    labels = [label for _, labels in batch for label in labels]
    sound, labelled = torch.tensor([label is True for label in labels]), torch.tensor([x is not None for x in labels])
    row_of = torch.tensor([number for number, (_, labels) in enumerate(batch) for _ in labels])
    pairs = (row_of[:, None] == row_of) & sound[:, None] & ~sound
    weights = pairs * torch.where(labelled, 1, _UNLABELLED_WEIGHT)
    ranking = (functional.softplus(logits - logits[:, None]) * weights).sum() / weights.sum().clamp_min(1)
    return functional.binary_cross_entropy_with_logits(logits[labelled], sound[labelled].float()) + ranking


def _save_adapter(check: MeaningCheck, output: Path) -> None:
    tensors = {f"head.{name}": weight for name, weight in check.head.state_dict().items()}
    for name, module in check.backbone.named_modules():
        if isinstance(module, peft.tuners.lora.Linear):
            tensors[f"{name}.down"] = module.lora_A["default"].weight
            tensors[f"{name}.up"] = LORA_SCALE * module.lora_B["default"].weight
    save_file({name: tensor.detach().half() for name, tensor in tensors.items()}, output)
