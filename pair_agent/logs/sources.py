"""What a user may pass as logs: paths, folders, globs, Hub names, datasets and Python iterables."""

import glob
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from pair_agent.dialogue import Dialogue
from pair_agent.errors import PairError
from pair_agent.logs.containers import SUFFIXES, origin_of, scan_file, suffix_of
from pair_agent.logs.options import SKIPPED_FILE, LogOptions
from pair_agent.logs.records import BadRecord, Origin, RecordStream
from pair_agent.logs.store import is_store
from pair_agent.logs.values import listed, printable, shown

Source = tuple[Origin, RecordStream]
_HUB_NAME = re.compile(r"(?P<scheme>hf://(?:datasets/)?)?(?P<name>(?P<owner>[A-Za-z0-9][\w.-]*)/\w[\w.-]*)")
_NOT_LOGS = ("readme", "license", "licence", "notice")


def open_sources(sources: Any, options: LogOptions, notes: list[str]) -> Iterator[Source]:
    """Yield each file or dataset in turn, opened only when its turn comes. A file that is named twice is read once."""
    several = isinstance(sources, list | tuple) and not any(map(_is_record, sources[:1]))
    seen: set[Path] = set()
    for source in sources if several else [sources]:
        if not isinstance(source, str | os.PathLike):
            yield from _from_python(source, "the given records", options)
            continue
        for path in _expand(str(os.fspath(source)), options, notes):
            if isinstance(path, str) or _is_saved_dataset(path):
                yield from _from_python(_load_dataset(path, options), printable(str(path)), options)
            elif (real := path.resolve()) not in seen:
                if options.skip_bad and real == options.skipped_file.resolve():
                    raise PairError(f"{printable(str(path))} is both a log and the --skipped-file.")
                seen.add(real)
                origin = origin_of(path, options)
                yield origin, scan_file(path, origin, options)


def check_not_a_source(output: Path, sources: list[str], options: LogOptions) -> None:
    """Refuse an output file that is one of the files to be read."""
    files = [path for source in sources for path in _expand(source, options, []) if isinstance(path, Path)]
    for file in filter(None, [*files, options.outcome_file]):
        if str(output) != "-" and file.resolve() == output.expanduser().resolve():
            raise PairError(f"Writing {output} would replace the input {file}. Choose another output.")


def _is_record(item: Any) -> bool:
    return isinstance(item, Dialogue) or (isinstance(item, Mapping) and not _is_dataset_dict(item))


def _is_dataset_dict(item: Any) -> bool:
    datasets = sys.modules.get("datasets")  # nobody can hold a dataset without having imported this
    return datasets is not None and isinstance(item, datasets.DatasetDict | datasets.IterableDatasetDict)


def _is_saved_dataset(path: Path) -> bool:
    return path.is_dir() and any((path / name).is_file() for name in ("dataset_dict.json", "dataset_info.json"))


def _expand(name: str, options: LogOptions, notes: list[str]) -> list[Path | str]:
    """Return the paths that a name stands for, or the name of a Hub dataset."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111 - Path.expanduser raises on an unknown user
    exists = bool(name) and os.path.exists(path)  # noqa: PTH110 - Path.exists raises on a name that is too long
    if name == "-" or (exists and (not path.is_dir() or _is_saved_dataset(path))):
        return [path]
    if not exists and not glob.has_magic(name):
        hub = _HUB_NAME.fullmatch(name)
        if hub:
            is_mistyped_path = suffix_of(name) in (*SUFFIXES, ".sqlite", ".db") or Path(hub["owner"]).exists()
            if hub["scheme"] or not is_mistyped_path:
                return [hub["name"]]
        raise PairError(f"There is no file or folder {shown(name) if len(name) > 500 else printable(name)}.")
    matches = [path] if exists else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    files = [file for match in matches for file in (_files_in(match) if match.is_dir() else [match])]
    ours = {file.resolve() for file in (options.outcome_file, options.skipped_file) if file}
    files = [file for file in files if file.name != SKIPPED_FILE.name and file.resolve() not in ours]
    files = [file for file in files if file.stem.lower() not in _NOT_LOGS and not file.name.startswith("~$")]
    logs = [file for file in files if suffix_of(file) in SUFFIXES or file.suffix == ".gz" or is_store(file)]
    if not logs and not exists:  # a pattern such as part-* asks for its files whatever they are called
        logs = files
    if not logs:
        raise PairError(f"No logs in {printable(name)}: looked for {', '.join(SUFFIXES)}, gzipped or not.")
    if others := sorted(set(files) - set(logs)):
        notes.append(f"Not read in {printable(name)}, as no known kind of log: {listed((f.name for f in others), 5)}.")
    return [*logs]


def _files_in(folder: Path) -> list[Path]:
    """Hidden files, the shadows that macOS leaves in archives, and models that were saved there, are left out."""
    found = sorted(Path(name) for name in glob.glob("**/*", root_dir=folder, recursive=True))  # noqa: PTH207
    models = {file.parent for file in found if file.name == "pair.json"}
    found = [file for file in found if models.isdisjoint(file.parents)]
    return [folder / file for file in found if "__MACOSX" not in file.parts and (folder / file).is_file()]


def _load_dataset(name: str | Path, options: LogOptions) -> Any:
    import datasets

    try:
        if isinstance(name, Path):
            saved = datasets.load_from_disk(str(name))
            return saved[options.hub_split] if options.hub_split and _is_dataset_dict(saved) else saved
        return datasets.load_dataset(name, options.hub_config, split=options.hub_split, streaming=True)
    except Exception as error:  # network, access and format errors share no base class
        kind = "a saved dataset" if isinstance(name, Path) else "a file or folder, nor a Hub dataset"
        cause = printable(str(error)[:400])
        raise PairError(f"{printable(str(name))} is not {kind} that could be loaded: {cause}") from None


def _from_python(source: Any, name: str, options: LogOptions) -> Iterator[Source]:
    if _is_dataset_dict(source):
        for split, dataset in source.items():
            yield from _from_python(dataset, f"{name} ({split})", options)
        return
    origin = Origin(name, decimal_mark=options.decimal_mark)
    if _is_record(source):
        source = [source]
    elif hasattr(source, "with_format") and hasattr(source, "features"):
        origin.container, origin.padded = "dataset", True
        source = _dataset_rows(source, name)
    elif hasattr(source, "itertuples"):
        origin.container = "DataFrame"
        source = source.astype(object).where(source.notna(), None).to_dict("records")
    elif isinstance(source, bytes) or not isinstance(source, Iterable):
        raise PairError(f"Logs must be a path, a dataset or an iterable of records, not {shown(source)}.")
    records = ((f"{name}, record {number}", _checked(item)) for number, item in enumerate(source, 1))
    yield origin, records


def _dataset_rows(dataset: Any, name: str) -> Iterator[Any]:
    try:
        yield from dataset.with_format(None)
    except Exception as error:  # a streamed dataset meets network and format errors only now
        raise PairError(f"Cannot read {name}: {printable(str(error)[:400])}") from None


def _checked(item: Any) -> Any:
    if type(item) is dict or isinstance(item, Dialogue):
        return item
    if isinstance(item, Mapping):
        return dict(item)
    return {"messages": item} if isinstance(item, list) else BadRecord(f"expected a dict, found {shown(item)}")
