import pytest

from pair_agent.files import atomic, lines_to


def test_failed_write_keeps_the_old_file_and_leaves_nothing_else(tmp_path):
    (path := tmp_path / "out.txt").write_text("old")
    with pytest.raises(ZeroDivisionError), atomic(path) as draft:
        draft.write_text("half")
        raise ZeroDivisionError
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == "old"


def test_writing_through_a_link_keeps_the_link(tmp_path):
    (real := tmp_path / "real").write_text("old")
    (link := tmp_path / "link").symlink_to(real)
    with atomic(link) as draft:
        draft.write_text("new")
    assert link.is_symlink()
    assert real.read_text() == "new"


def test_a_private_file_stays_private(tmp_path):
    (path := tmp_path / "out").touch(mode=0o600)
    with atomic(path) as draft:
        draft.write_text("new")
    assert path.stat().st_mode & 0o777 == 0o600


def test_an_inherited_descriptor_is_appended_to(tmp_path):
    (path := tmp_path / "out").write_bytes(b"earlier\n")
    with path.open("ab") as opened, lines_to(f"/dev/fd/{opened.fileno()}") as file:
        file.write(b"later\n")
    assert path.read_bytes() == b"earlier\nlater\n"
