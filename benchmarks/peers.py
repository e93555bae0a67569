"""sentence-transformers' own trainers on the same logs, for a fixed time. They need the `bench` extra."""

import tempfile
import time
from collections.abc import Sequence
from typing import Any

import sentence_transformers as st
import torch
from datasets import Dataset
from sentence_transformers.cross_encoder import losses as cross_losses
from sentence_transformers.sentence_transformer import losses
from transformers import TrainerCallback

from benchmarks.common import Scorer
from benchmarks.sgd_cases import Case
from pair_agent import load_logs
from pair_agent.dialogue import render

GPU = torch.cuda.is_available()
TOKENS = 256 if GPU else 128
"""Of the newest turns. A CPU learns more from twice the examples than from twice the history."""


class Clock(TrainerCallback):
    """Warms the learning rate up and down by the time spent, so that a run that is cut short is still annealed."""

    def __init__(self, seconds: float) -> None:
        self.start, self.seconds = time.perf_counter(), seconds

    def on_step_begin(self, args: Any, state: Any, control: Any, optimizer: Any, **_: Any) -> None:
        spent = (time.perf_counter() - self.start) / self.seconds
        for group in optimizer.param_groups:
            group["lr"] = args.learning_rate * max(0.0, min(spent / 0.1, (1 - spent) / 0.9))

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_training_stop = time.perf_counter() - self.start > self.seconds


def bi_encoder(records: list[dict[str, Any]], backbone: str, seconds: float) -> Scorer:
    """In-batch negatives, with no reply twice in a batch."""
    clock, model = Clock(seconds), st.SentenceTransformer(backbone)
    model.max_seq_length, model.tokenizer.truncation_side = TOKENS, "left"
    arguments = _arguments(st.SentenceTransformerTrainingArguments, 128 if GPU else 32, batch_sampler="no_duplicates")
    loss = losses.MultipleNegativesRankingLoss(model)
    st.SentenceTransformerTrainer(model, arguments, _pairs(records), loss=loss, callbacks=[clock]).train()

    def score(cases: Sequence[Case]) -> list[list[float]]:
        prefixes = model.encode([render(case.prefix) for case in cases], normalize_embeddings=True)
        texts = list({text for case in cases for text in case.candidates})
        vectors = dict(zip(texts, model.encode(texts, normalize_embeddings=True), strict=True))
        return [[float(vectors[t] @ prefix) for t in c.candidates] for c, prefix in zip(cases, prefixes, strict=True)]

    return score


def cross_encoder(records: list[dict[str, Any]], backbone: str, seconds: float) -> Scorer:
    """A softmax over the logged reply and others from the batch."""
    clock, model = Clock(seconds), st.CrossEncoder(backbone, num_labels=1, max_length=TOKENS)
    model.tokenizer.truncation_side = "left"
    arguments = _arguments(st.CrossEncoderTrainingArguments, 32 if GPU else 8)
    loss = cross_losses.MultipleNegativesRankingLoss(model, num_negatives=7 if GPU else 3)
    st.CrossEncoderTrainer(model, arguments, _pairs(records), loss=loss, callbacks=[clock]).train()

    def score(cases: Sequence[Case]) -> list[list[float]]:
        pairs = [(render(case.prefix), text) for case in cases for text in case.candidates]
        scores = iter(model.predict(pairs, batch_size=256 if GPU else 16, activation_fn=torch.nn.Identity()).tolist())
        return [[next(scores) for _ in case.candidates] for case in cases]

    return score


def _pairs(records: list[dict[str, Any]]) -> Dataset:
    pairs = [(render(d.messages[:index]), d.messages[index].text) for d in load_logs(records) for index in d.actions]
    return Dataset.from_dict(dict(zip(("prefix", "reply"), map(list, zip(*pairs, strict=True)), strict=True)))


def _arguments(kind: Any, batch: int, **more: Any) -> Any:
    return kind(
        tempfile.gettempdir(),
        num_train_epochs=1000,
        per_device_train_batch_size=batch,
        learning_rate=1e-4,
        lr_scheduler_type="constant",
        bf16=GPU,
        save_strategy="no",
        logging_steps=50,
        disable_tqdm=True,
        report_to="none",
        **more,
    )
