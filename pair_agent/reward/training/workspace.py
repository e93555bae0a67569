"""The output folder while a model is trained into it. Whenever the process dies, no half of anything can be read.

    OUTPUT/.unfinished/RUN/checkpoint.pt    replaced in one rename
    OUTPUT/.unfinished/RUN/metrics.jsonl
    OUTPUT/.unfinished/RUN/model/           the finished model, until its files have moved up

RUN is a hash of the logs and settings, so a run never meets, or replaces, the checkpoint of another.
"""

import os
import pickle
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from pair_agent.errors import PairError
from pair_agent.files import atomic
from pair_agent.reward.folder import ACTION_ENCODER, MANIFEST, UNFINISHED
from pair_agent.reward.training import metrics

CHECKPOINT = "checkpoint.pt"
CHECKPOINT_VERSION = 1


def check_free(output: Path, overwrite: bool) -> None:
    if not output.exists() or (output.is_dir() and not any(output.glob("[!.]*"))):
        return
    if not (output / MANIFEST).is_file():
        raise PairError(f"{output} exists and is not a PAIR model. Choose a new or empty folder.")
    if not overwrite:
        raise PairError(f"{output} already holds a model. Choose another folder, or pass --overwrite.")


@contextmanager
def claimed(output: Path) -> Iterator[None]:
    """Keep other runs out of a folder, and finish any move that was cut off. If no checkpoint is left, nothing is."""
    existed, unfinished = output.exists(), output / UNFINISHED
    try:
        unfinished.mkdir(parents=True, exist_ok=True)
        lock = FileLock(unfinished / "lock").acquire(blocking=False)
    except Timeout:
        raise PairError(f"Another run is training into {output}.") from None
    except OSError as error:
        raise PairError(f"Cannot write {output}: {error.strerror}") from None
    try:
        with lock:
            for model in list(unfinished.glob("*/model")):
                _move_up(model, output)
            yield
    finally:
        if not any(unfinished.glob(f"*/{CHECKPOINT}")) and not any(unfinished.glob("*/model")):
            shutil.rmtree(unfinished, ignore_errors=True)
            if not existed:
                with suppress(OSError):  # it holds the model
                    output.rmdir()


class Workspace:
    def __init__(self, output: Path, run: str, origin: str) -> None:
        """`origin` tells apart the models that an update may have started from under one name."""
        self.output, self.run, self.folder = output, run, output / UNFINISHED / run
        self._stamp = {"format_version": CHECKPOINT_VERSION, "origin": origin}

    @property
    def has_checkpoint(self) -> bool:
        return (self.folder / CHECKPOINT).is_file()

    def open(self, must_resume: bool) -> dict[str, Any] | None:
        """The state that this run saved last, if any."""
        path = self.folder / CHECKPOINT
        if not self.has_checkpoint:
            if must_resume and any(self.folder.parent.glob(f"*/{CHECKPOINT}")):
                raise PairError(
                    f"The unfinished run in {self.output} had other logs, settings or processes. Repeat its command, "
                    "or leave out --resume to start anew."
                )
            self.folder.mkdir(exist_ok=True)
            return None
        try:
            state: dict[str, Any] = torch.load(path, "cpu", weights_only=True)
            if state["format_version"] > CHECKPOINT_VERSION:
                raise PairError(
                    f"{path} has checkpoint format {state['format_version']}. Upgrade pair_agent to open it."
                )
        except (RuntimeError, EOFError, KeyError, OSError, pickle.UnpicklingError):
            raise PairError(f"{path} is damaged. Delete it to start anew.") from None
        if state["origin"] != self._stamp["origin"]:
            raise PairError(f"The --from model has changed since {path} was saved. Delete that to start anew.")
        return state

    def save(self, state: dict[str, Any]) -> None:
        with atomic(self.folder / CHECKPOINT) as draft, draft.open("wb") as file:
            try:
                torch.save(self._stamp | state, file)
            except RuntimeError as error:  # how torch reports a full disk
                raise PairError(f"Cannot write a checkpoint in {self.folder}. Is the disk full? ({error})") from None
            file.flush()
            os.fsync(file.fileno())

    def publish(self, write: Callable[[Path], None]) -> None:
        """`write` fills a folder with the model, whose files then replace those of the output."""
        with atomic(self.folder / "model") as draft:
            draft.mkdir()
            write(draft)
            shutil.copy(self.folder / metrics.FILE, draft)
            if (self.folder / metrics.TRACKED).is_dir():
                shutil.copytree(self.folder / metrics.TRACKED, draft / metrics.TRACKED)
            for weights in draft.rglob("*.safetensors"):  # written for their owner alone, which a server may not be
                shutil.copymode(draft / MANIFEST, weights)
            (self.folder / "parts").write_text("\n".join(entry.name for entry in draft.iterdir()))
        _move_up(self.folder / "model", self.output)


def _move_up(model: Path, output: Path) -> None:
    """The manifest goes first and comes last, so that a mixture of two models never loads. It can be repeated."""
    if (model / MANIFEST).is_file():
        (output / MANIFEST).unlink(missing_ok=True)
        for name in {ACTION_ENCODER, metrics.TRACKED} - set((model.parent / "parts").read_text().split()):
            shutil.rmtree(output / name, ignore_errors=True)
        for entry in sorted(model.iterdir(), key=lambda entry: entry.name == MANIFEST):
            shutil.rmtree(output / entry.name, ignore_errors=True)
            entry.replace(output / entry.name)
    for run in (output / UNFINISHED).glob("*/"):
        shutil.rmtree(run)
