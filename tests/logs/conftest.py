import json

import pytest

from pair_agent.logs.load import load_logs
from pair_agent.logs.options import LogOptions


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def save(tmp_path):
    """Write text, bytes, or records as JSON Lines, and return the file's name."""

    def write(name, content):
        if isinstance(content, list):
            content = "".join(json.dumps(record) + "\n" for record in content)
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return name

    return write


@pytest.fixture
def load():
    return lambda sources, **options: load_logs(sources, LogOptions(**options))
