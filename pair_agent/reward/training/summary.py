"""What a training run found, for the terminal, for training.json and for the model card."""

from pathlib import Path
from typing import Any, NamedTuple

import orjson

from pair_agent.errors import PairError
from pair_agent.reward.folder import FORMAT_VERSION
from pair_agent.reward.model import PairModel

FILE, CARD = "training.json", "README.md"
_CARD_HEAD = "---\nlibrary_name: pair_agent\npipeline_tag: text-ranking\n"


class Summary(NamedTuple):
    encoder: str
    training_dialogues: int
    validation_dialogues: int
    """Both include those of a model that it was updated from."""
    selection: float | None
    """How often a held-out logged reply fits better than nine other held-out replies. Chance is 0.1."""
    trust: float | None
    """How much of the advantage held up on held-out dialogues. None for demonstrations."""
    trained_on: str = ""
    labels: dict[str, float] = {}  # noqa: RUF012
    """For each label, the share of held-out turns whose class is predicted."""

    def describe(self) -> str:
        lines = []
        if self.selection is not None:
            lines.append(
                f"Fit: on held-out dialogues, the logged reply beats nine of their other replies {self.selection:.0%} "
                "of the time. Chance is 10%."
            )
        if self.trust is None:
            lines.append("Advantage: there were no outcomes to learn it from, so replies are ranked by fit.")
        elif self.trust == 0:
            lines.append(
                "Advantage: held-out dialogues were too few or did not bear it out, so replies are ranked by fit."
            )
        else:
            lines.append(
                f"Advantage: it counts with weight {self.trust:.2f}, as far as it held up on held-out dialogues."
            )
        lines += [f"Label {name!r}: right on {share:.0%} of held-out turns." for name, share in self.labels.items()]
        return "\n".join(lines)


def write_summary(summary: Summary, folder: Path, **more: Any) -> None:
    (folder / FILE).write_bytes(orjson.dumps(summary._asdict() | more, option=orjson.OPT_INDENT_2))


def read_summary(folder: Path) -> tuple[Summary, dict[str, Any]]:
    """The summary, and all of the file."""
    try:
        fields = orjson.loads((folder / FILE).read_bytes())
        return Summary(**{name: fields[name] for name in Summary._fields if name in fields}), fields
    except (OSError, ValueError, TypeError) as error:
        raise PairError(f"Cannot read {folder / FILE}: {error}") from None


def is_card(path: Path) -> bool:
    return path.read_text(encoding="utf-8", errors="replace").startswith(_CARD_HEAD)


def model_card(summary: Summary, model: PairModel, tuning: str) -> str:
    """With the Hub's metadata. The users' own text goes only inside code blocks."""
    design, layers = model.design, model.encoder.backbone.config.num_hidden_layers
    facts = [
        f"Trained on: {summary.trained_on}",
        f"Dialogues: {summary.training_dialogues:,}, and {summary.validation_dialogues:,} more to validate on",
        f"Architecture: {design.architecture}, width {design.width}, model format {FORMAT_VERSION}",
        f"Encoder: {summary.encoder}, {layers} layers, tuning: {tuning}",
        *(f"Vetoes: {name} = {' or '.join(classes)}" for name, classes in model.veto.classes.items()),
    ]

    def block(text: str) -> str:
        return "\n".join(f"    {line}" for line in text.splitlines())

    return f"""{_CARD_HEAD}tags: [reward-model, dialogue]
---

# A PAIR model

It scores an agent's candidate replies, given the dialogue so far.

```python
from pair_agent import Reranker

reranker = Reranker.load("THIS FOLDER, OR ITS NAME ON THE HUB")
reranker.score([{{"role": "user", "content": "Hello"}}], ["How can I help?", "Goodbye."])  # higher is better
```

## Training

{block(chr(10).join(facts))}

`settings.yaml` has every setting, and `metrics.jsonl` the curves.

## Measured on the validation split

{block(summary.describe())}

## Limits

Logs show association: only an A/B test shows that reranking helps. Scores mean little on text unlike the logs, where
`uncertainty` is high. The encoder's own licence applies to its weights.

The folder holds no text from the logs, but for the names of label classes. It holds hashes of their dialogues and of
their frequent words and word pairs, with which someone could test a guess.
"""
