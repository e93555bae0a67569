"""A model's folder: JSON and safetensors, with no pickle and no text from the logs. Old formats are migrated here."""

import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from textwrap import indent
from typing import Any, Self

import numpy as np
import orjson
import torch
import yaml
from pydantic import TypeAdapter
from safetensors import SafetensorError
from safetensors.numpy import load, save
from safetensors.torch import load_file, save_file
from torch import Tensor
from xxhash import xxh3_64, xxh3_64_intdigest

from pair_agent import starter
from pair_agent.dialogue import Dialogue, turn_keys
from pair_agent.errors import PairError
from pair_agent.logs.corpus import Hashes, Logs, assign_splits
from pair_agent.reward.call_model import CallModel
from pair_agent.reward.config import STARTER
from pair_agent.reward.data import Veto
from pair_agent.reward.encoder import TextEncoder
from pair_agent.reward.meaning import BACKBONE, MeaningCheck
from pair_agent.reward.model import ModelConfig, PairModel
from pair_agent.reward.regression import Evidence, LinearModel
from pair_agent.reward.scoring import Calibration
from pair_agent.reward.text import Kind, Mask
from pair_agent.runs import SETTINGS, TRACKERS, UNFINISHED, FolderKind

FORMAT_VERSION = 3
MANIFEST, WEIGHTS, ENCODER, ACTION_ENCODER = "pair.json", "pair.safetensors", "encoder", "action_encoder"
SUMMARY, IMPORTANCE, CARD = "training.json", "importance.safetensors", "README.md"
MEANING = "meaning"
MODEL_FOLDER = FolderKind("a PAIR model", marker=MANIFEST, parts=(ACTION_ENCODER, MEANING, TRACKERS))
_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@(\S+))?")
_HUB_FILES = ["*.json", "*.safetensors", "*.yaml"]
_CARD_HEAD = "---\nlibrary_name: pair_agent\npipeline_tag: text-ranking\n"

Weights = dict[str, Tensor]

SEEN, _SEEN_VERSION = "seen.safetensors", 1


class Manifest(ModelConfig):
    format_version: int = FORMAT_VERSION
    budgets: dict[Kind, int]
    calibration: Calibration
    veto: Veto
    whole_numbers: bool
    meaning_check: bool
    score_quantiles: list[float]
    encoder_by_name: tuple[str, int] | None = None  # the starter's folder names its encoder and depth, to stay small
    checksums: dict[str, str]  # of each file that decides a score, by its path in the folder


EVIDENCE = {
    "outcome": "The advantage predicts outcomes",
    "tool_error": "The advantage predicts tools' errors",
    "objection": "The advantage predicts users' objections",
    "error": "A call's structure predicts its error",
    "harm": "A call's structure predicts outcomes",
    "near_miss": "A call's structure tells it from one with a wrong value",
}


@dataclass(frozen=True)
class Summary:
    """This is what a training run found, for the terminal, for training.json and for the model card."""

    encoder: str
    training_dialogues: int
    validation_dialogues: int
    """Both counts include those of a model that this one was updated from."""
    selection: float | None
    """A held-out logged reply fits better than nine other held-out replies this often. Chance is 0.1."""
    trust: float | None
    """This much of the advantage held up on held-out dialogues. It is None for demonstrations."""
    trained_on: str = ""
    labels: dict[str, float] = field(default_factory=dict)
    """Each label's class is predicted for this share of held-out turns."""
    evidence: dict[str, Evidence] = field(default_factory=dict)
    """This is how each prediction in `EVIDENCE` fared on groups that neither trained it nor chose its epoch."""
    fit_weight: float = 1.0
    run: str = ""
    """This is the hash of the run's logs and settings."""
    epochs: list[dict[str, Any]] = field(default_factory=list, repr=False)

    @property
    def predicts_outcomes(self) -> bool:
        """Say whether a part of the score that counts has predicted held-out outcomes."""
        return any(self.evidence[name].trust for name in ("outcome", "harm") if name in self.evidence)

    def describe(self) -> str:
        lines = []
        if self.selection is not None:
            lines.append(
                f"Fit: on held-out dialogues, the logged reply beats nine of their other replies {self.selection:.0%} "
                "of the time. Chance is 10%."
            )
        if self.trust is None:
            lines.append("Advantage: there were no outcomes to learn it from, so it does not count.")
        elif self.trust == 0:
            lines.append("Advantage: held-out dialogues were too few or did not bear it out, so it does not count.")
        else:
            lines.append(
                f"Advantage: it counts with weight {self.trust:.2f}, as far as it held up on held-out dialogues, and "
                f"the fit with weight {self.fit_weight:.2f}."
            )
        lines += [
            f"{EVIDENCE[name]}: {'yes' if found.trust else 'not shown'} (correlation {found.correlation:.2f} on "
            f"{found.groups:,} held-out dialogues or groups)."
            for name, found in self.evidence.items()
        ]
        lines += [f"Label {name!r}: right on {share:.0%} of held-out turns." for name, share in self.labels.items()]
        return "\n".join(lines)


def save_model(model: PairModel, folder: Path, encoder_name: str | None = None) -> None:
    """Write a folder that needs no network. With `encoder_name`, pretrained models are named in place of copied."""
    weights = model.learned.state_dict() | _call_weights(model.calls or CallModel.empty())
    if encoder_name:  # such a folder ships with the package, so it takes half of the space
        weights |= {name: x.half() for name, x in weights.items() if name.startswith("network") and x.ndim == 2}
    else:
        model.encoder.save(folder / ENCODER)
        if model.config.separate_encoders:
            model.encoder.save(folder / ACTION_ENCODER, of_actions=True)
        if model.meaning:
            model.meaning.save(folder / MEANING)
    if model.meaning:
        weights |= model.meaning.head.state_dict(prefix="meaning.")
    save_file(weights, folder / WEIGHTS)
    encoder_files = [path for name in (ENCODER, ACTION_ENCODER, MEANING) for path in sorted(folder.glob(f"{name}/*"))]
    files = [folder / WEIGHTS, *(path for path in encoder_files if path.suffix in (".json", ".safetensors"))]
    manifest = Manifest(
        **model.config.model_dump(),
        budgets=model.encoder.budgets,
        calibration=model.calibration,
        veto=model.veto,
        whole_numbers=model.encoder.whole_numbers,
        meaning_check=model.meaning is not None,
        score_quantiles=model.score_quantiles,
        encoder_by_name=(encoder_name, model.encoder.backbone.config.num_hidden_layers) if encoder_name else None,
        checksums={path.relative_to(folder).as_posix(): _checksum(path) for path in files},
    )
    (folder / MANIFEST).write_text(manifest.model_dump_json(indent=2) + "\n", encoding="utf-8")


def load_model(folder: Path) -> PairModel:
    """Open a model of any format so far, and refuse one that is incomplete or damaged."""
    if not (folder / MANIFEST).is_file():
        if (folder / UNFINISHED).is_dir():
            raise PairError(f"The training of {folder} has not finished. If it stopped, repeat it with --resume.")
        raise PairError(f"{folder} is not a PAIR model: it has no {MANIFEST}. `pair train` makes one.")
    try:
        manifest = _read_manifest(folder)
        for name, checksum in manifest.checksums.items():
            if not (folder / name).is_file():
                raise ValueError(f"it has no {name}")
            if _checksum(folder / name) != checksum:
                raise ValueError(f"{name} is not as it was saved")
        config = ModelConfig(**manifest.model_dump(include=set(ModelConfig.model_fields)))
        with torch.random.fork_rng(devices=[]):  # loading must not disturb the caller's random numbers
            model = PairModel(_load_encoder(folder / ENCODER, manifest), config, manifest.veto)
            if config.separate_encoders:
                model.encoder.action_backbone = _load_encoder(folder / ACTION_ENCODER, manifest).backbone
            if manifest.meaning_check:
                by_name = manifest.encoder_by_name
                model.meaning = MeaningCheck.pretrained() if by_name else MeaningCheck.load(folder / MEANING)
        weights = load_file(folder / WEIGHTS)
        if not manifest.checksums:
            _check_plausible(weights | model.encoder.state_dict())
        model.calls = _read_call_model(_take(weights, "calls."))
        if model.meaning:
            model.meaning.head.load_state_dict(_take(weights, "meaning."))
        model.learned.load_state_dict(_migrate_weights(weights, manifest.format_version, model))
    except (OSError, ValueError, KeyError, TypeError, RuntimeError, SafetensorError) as error:
        cause = " ".join(str(error).split())[:300]
        raise PairError(f"The model in {folder} is damaged: {cause}. Copy or train it again.") from None
    model.calibration, model.score_quantiles = manifest.calibration, manifest.score_quantiles
    model.encoder.whole_numbers = manifest.whole_numbers
    return model.eval()


def _call_weights(calls: CallModel) -> Weights:
    arrays = calls._asdict() | calls.linear._asdict()
    return {f"calls.{name}": torch.tensor(x) for name, x in arrays.items() if isinstance(x, np.ndarray)}


def _read_call_model(weights: Weights) -> CallModel | None:
    if not weights:
        return None
    arrays = {name: tensor.numpy() for name, tensor in weights.items()}
    return CallModel(linear=LinearModel(arrays.pop("hashes"), arrays.pop("weights")), **arrays)


def _take(weights: Weights, prefix: str) -> Weights:
    """Remove the weights whose names have this prefix, and return them without it."""
    return {name.removeprefix(prefix): weights.pop(name) for name in list(weights) if name.startswith(prefix)}


def _read_manifest(folder: Path) -> Manifest:
    """Read pair.json, and fill in what an older format did not have."""
    fields = orjson.loads((folder / MANIFEST).read_bytes())
    version = fields["format_version"]
    if version > FORMAT_VERSION:
        raise PairError(f"{folder} has model format {version}. Upgrade pair_agent to open it.")
    if version < 2:
        fields |= {"architecture": "turn-wise", "fusion": "concat", "history_tokens": 256, "separate_encoders": False}
        fields |= {"labels": {}, "veto": {}}
    if version < 3:
        fields |= {"checksums": {}, "whole_numbers": False, "meaning_check": False, "score_quantiles": []}
        fields["calibration"] |= {"fit_weight": 1, "fit_bonus": 0, "soundness_offset": 0}
    return Manifest(**fields)


def _migrate_weights(weights: Weights, version: int, model: PairModel) -> Weights:
    """Add the weights that an older format did not have, with values that leave its scores as they were."""
    added = {}
    if version < 2:  # it had no running maximum, and this one adds nothing until an update trains it
        generator = torch.Generator().manual_seed(0)
        for name, weight in model.learned.state_dict().items():
            if name.startswith("network.notice"):
                added[name] = torch.randn(weight.shape, generator=generator) * (0 if "noticed" in name else 0.03)
    return added | weights


def _load_encoder(folder: Path, manifest: Manifest) -> TextEncoder:
    if manifest.encoder_by_name:
        name, layers = manifest.encoder_by_name
        return TextEncoder.load(name, manifest.budgets, layers)
    # Without the folder, transformers would look on the Hub. Without the file, it would make up an empty vocabulary.
    if not (folder / "tokenizer.json").is_file():
        raise ValueError(f"it has no {folder.name}/tokenizer.json")
    return TextEncoder.load(folder, manifest.budgets, complete=True)


def _checksum(path: Path) -> str:
    if path.suffix == ".json":  # git may change its line endings
        return xxh3_64(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest()
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxh3_64).hexdigest()


def _check_plausible(weights: Weights) -> None:
    """Look for the rows of zeros that a broken copy leaves, in a folder that has no checksums."""
    for name, weight in weights.items():
        # Narrow matrices and gram embeddings may rightly have rows that nothing has trained.
        if weight.ndim == 2 and min(weight.shape) >= 16 and not name.endswith(".grams"):
            row_sizes = weight.norm(dim=1)
            if not row_sizes.isfinite().all() or (row_sizes == 0).float().mean() > 0.1:
                raise ValueError(f"the weights {name} are partly zeros or not numbers")


def find_folder(name: str | Path) -> Path:
    """Return a local folder or the starter's, or download `owner/name[@revision]` from the Hugging Face Hub.

    A name under a folder that exists, such as a mistyped runs/model, never goes to the Hub.
    """
    folder = Path(name).expanduser()
    if str(name) == STARTER and not (folder / MANIFEST).exists():
        return starter.FOLDER
    if not (match := _HUB_NAME.fullmatch(str(name))) or Path(folder.parts[0]).exists():
        return folder
    from huggingface_hub import hf_hub_download, snapshot_download

    try:
        hf_hub_download(match[1], MANIFEST, revision=match[2])  # first, so that no other kind of model is downloaded
        return Path(snapshot_download(match[1], revision=match[2], allow_patterns=_HUB_FILES))
    except Exception as error:  # the Hub client raises its own kinds, and its HTTP library's
        cause = str(error).strip().partition("\n")[0]
        raise PairError(f"{name} is not a folder, nor a PAIR model that the Hub would give: {cause}") from None


def save_importance(importance: Weights, folder: Path) -> None:
    save_file({name: fisher.bfloat16() for name, fisher in importance.items()}, folder / IMPORTANCE)


def load_importance(folder: Path) -> Weights:
    """Return the stored Fisher information by the names of `PairModel.learned`, or nothing if the folder has none."""
    if not (folder / IMPORTANCE).exists():
        return {}
    try:
        return {name: fisher.float() for name, fisher in load_file(folder / IMPORTANCE).items()}
    except SafetensorError as error:
        raise PairError(f"{folder / IMPORTANCE} is damaged: {error}") from None


def read_summary(folder: Path) -> Summary:
    try:
        return TypeAdapter(Summary).validate_json((folder / SUMMARY).read_bytes())
    except (OSError, ValueError) as error:
        raise PairError(f"Cannot read {folder / SUMMARY}: {error}") from None


def has_own_readme(folder: Path) -> bool:
    """Return whether the folder has a README that is the user's, and not a model card."""
    path = folder / CARD
    return path.is_file() and not path.read_text(encoding="utf-8", errors="replace").startswith(_CARD_HEAD)


def model_card(summary: Summary, model: PairModel, tuning: str) -> str:
    """Write a card with the Hub's metadata. The users' own text goes only inside code blocks."""
    config, layers = model.config, model.encoder.backbone.config.num_hidden_layers
    facts = [
        f"Trained on: {summary.trained_on}",
        f"Dialogues: {summary.training_dialogues:,}, and {summary.validation_dialogues:,} more to validate on",
        f"Architecture: {config.architecture}, width {config.width}, model format {FORMAT_VERSION}",
        f"Encoder: {summary.encoder}, {layers} layers, tuning: {tuning}",
        *([f"Meaning check: {BACKBONE}, with the adapter of pair_agent"] if model.meaning else []),
        *(f"Vetoes: {name} = {' or '.join(classes)}" for name, classes in model.veto.classes.items()),
    ]
    training, measured = (indent(text, "    ") for text in ("\n".join(facts), summary.describe()))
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

{training}

`settings.yaml` has every setting, and `metrics.jsonl` the curves.

## Measured on the validation split

{measured}

## Limits

Logs show association: only an A/B test shows that reranking helps. Scores mean little on text unlike the logs, where
`uncertainty` is high. The encoder's own licence applies to its weights.

The folder holds no text from the logs, but for the names of label classes. It holds hashes of their dialogues and of
their frequent words, word pairs and facts about tool calls, with which someone could test a guess.
"""


@dataclass(frozen=True)
class Seen:
    """These are hashes of the dialogues that a model has learned from, so that evaluation can leave them out."""

    hashes: Hashes
    test_share: float = 1.0
    """This is below 1 if the model, or one that it was updated from, kept no record. Only this share of any logs is
    then sure to be new to it, as splits go by hash.
    """

    @classmethod
    def load(cls, folder: Path) -> Self:
        if not (folder / SEEN).is_file():
            return cls(np.empty(0, np.uint64), training_settings(folder).get("test_share", 0.0))
        try:
            arrays = load((folder / SEEN).read_bytes())
            if arrays["format_version"].item() > _SEEN_VERSION:
                raise PairError(f"{folder / SEEN} has a newer format. Upgrade pair_agent to open it.")
            return cls(arrays["hashes"], arrays["test_share"].item())
        except (SafetensorError, KeyError, ValueError) as error:
            raise PairError(f"{folder / SEEN} is damaged: {error}") from None

    def dialogues(self, logs: Logs) -> Mask:
        """Mark the dialogues with the text of one that was seen, or that have grown from one under the same id."""
        known = set(self.hashes.tolist())

        def is_known(dialogue: Dialogue) -> bool:
            texts = [text for _, text in turn_keys(dialogue)]
            return texts[-1] in known or any(_named(dialogue.id, text) in known for text in texts)

        return np.fromiter(map(is_known, logs), bool, len(logs))

    def groups(self, logs: Logs) -> Mask:
        """Mark the dialogues of groups that were seen."""
        names = np.fromiter((_named(d.group) if d.group else 0 for d in logs), np.uint64, len(logs))
        return np.isin(names, self.hashes)

    def unrecorded(self, logs: Logs) -> Mask:
        """Mark the dialogues that a model which kept no record would have learned from, given these logs."""
        if self.test_share == 1:
            return np.zeros(len(logs), bool)
        if logs.from_triples:
            return logs.splits != "test"
        return assign_splits(logs.clusters, np.full(len(logs), -1, np.int8), 0, self.test_share) != "test"


def save_seen(folder: Path, sources: Iterable[Logs], earlier: Path | None = None) -> None:
    """Record all but the test splits of `sources`, and all that the model in the folder `earlier` had seen."""
    before = Seen.load(earlier) if earlier else Seen(np.empty(0, np.uint64))
    hashes = set(before.hashes.tolist())
    for logs in sources:
        for index in np.flatnonzero(logs.splits != "test").tolist():
            dialogue = logs[index]
            text = turn_keys(dialogue)[-1][1]
            hashes.update([text, _named(dialogue.id, text)])
            if dialogue.group:
                hashes.add(_named(dialogue.group))
    arrays = {
        "format_version": np.array([_SEEN_VERSION]),
        "hashes": np.array(sorted(hashes), np.uint64),
        "test_share": np.array([before.test_share]),
    }
    (folder / SEEN).write_bytes(save(arrays))


def training_settings(folder: Path) -> dict[str, Any]:
    """Return the settings that a model was trained with, or none if its folder has lost them."""
    path = folder / SETTINGS
    try:
        return dict(yaml.safe_load(path.read_bytes())) if path.is_file() else {}
    except (yaml.YAMLError, TypeError, ValueError) as error:
        raise PairError(f"{path} is damaged: {error}") from None


def _named(name: str, text: int = 0) -> int:
    return xxh3_64_intdigest(name.encode(), seed=text)
