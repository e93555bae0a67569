"""A model's folder: JSON and safetensors, with no pickle and no text from the logs."""

import re
from pathlib import Path

import orjson
import torch
from pydantic import ValidationError
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from pair_agent.errors import PairError
from pair_agent.reward.calibration import Calibration
from pair_agent.reward.encoder import TextEncoder
from pair_agent.reward.model import PairModel, Veto
from pair_agent.reward.networks.base import Design
from pair_agent.reward.texts import Kind

FORMAT_VERSION = 2
MANIFEST, WEIGHTS, ENCODER, ACTION_ENCODER = "pair.json", "pair.safetensors", "encoder", "action_encoder"
UNFINISHED = ".unfinished"
_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@(\S+))?")


class Manifest(Design):
    format_version: int = FORMAT_VERSION
    budgets: dict[Kind, int]
    calibration: Calibration
    veto: Veto = Veto()


def save_model(model: PairModel, folder: Path) -> None:
    model.encoder.save(folder / ENCODER)
    if model.design.separate_encoders:
        model.encoder.save(folder / ACTION_ENCODER, of_actions=True)
    save_file(model.learned.state_dict(), folder / WEIGHTS)
    manifest = Manifest(
        **model.design.model_dump(), budgets=model.encoder.budgets, calibration=model.calibration, veto=model.veto
    )
    (folder / MANIFEST).write_text(manifest.model_dump_json(indent=2) + "\n", encoding="utf-8")


def load_model(folder: Path) -> PairModel:
    if not (folder / MANIFEST).is_file():
        if (folder / UNFINISHED).is_dir():
            raise PairError(f"The training of {folder} has not finished. If it stopped, repeat it with --resume.")
        raise PairError(f"{folder} is not a PAIR model: it has no {MANIFEST}. `pair train` makes one.")

    def encoder(name: str) -> TextEncoder:
        if not (folder / name).is_dir():  # or its path would be looked up as a name on the Hub
            raise FileNotFoundError(f"it has no {name} folder")
        return TextEncoder.load(folder / name, manifest.budgets, complete=True)

    try:
        fields = orjson.loads((folder / MANIFEST).read_bytes())
        if fields["format_version"] > FORMAT_VERSION:
            raise PairError(f"{folder} has model format {fields['format_version']}. Upgrade pair_agent to open it.")
        manifest = Manifest(**fields)
        design = Design(**manifest.model_dump(include=set(Design.model_fields)))
        with torch.random.fork_rng(devices=[]):  # loading must not disturb the caller's random numbers
            model = PairModel(encoder(ENCODER), design, manifest.veto)
            if design.separate_encoders:
                model.encoder.action_backbone = encoder(ACTION_ENCODER).backbone
        weights = load_file(folder / WEIGHTS)
        model.learned.load_state_dict(_from_format_1(weights, model) if manifest.format_version == 1 else weights)
    except (OSError, ValueError, KeyError, TypeError, RuntimeError, SafetensorError, ValidationError) as error:
        raise PairError(f"The model in {folder} is damaged: {' '.join(str(error).split())[:300]}") from None
    model.calibration = manifest.calibration
    return model.eval()


def _from_format_1(weights: dict[str, torch.Tensor], model: PairModel) -> dict[str, torch.Tensor]:
    """It had no running maximum. This one adds nothing until an update trains it."""
    noise, added = torch.Generator().manual_seed(0), {}
    for name, weight in model.learned.state_dict().items():
        if name.startswith("network.notice"):
            added[name] = torch.randn(weight.shape, generator=noise) * (0 if "noticed" in name else 0.03)
    return added | weights


def find_folder(name: str | Path) -> Path:
    """A local folder, or the download of `owner/name[@revision]` from the Hugging Face Hub.

    A name under a folder that exists, such as a mistyped runs/model, never goes to the Hub.
    """
    folder = Path(name).expanduser()
    if not (match := _HUB_NAME.fullmatch(str(name))) or Path(folder.parts[0]).exists():
        return folder
    from huggingface_hub import hf_hub_download, snapshot_download

    try:
        hf_hub_download(match[1], MANIFEST, revision=match[2])  # first, so that no other kind of model is downloaded
        return Path(
            snapshot_download(match[1], revision=match[2], allow_patterns=["*.json", "*.safetensors", "*.yaml"])
        )
    except Exception as error:  # the Hub client raises its own kinds, and its HTTP library's
        cause = str(error).strip().partition("\n")[0]
        raise PairError(f"{name} is not a folder, nor a PAIR model that the Hub would give: {cause}") from None
