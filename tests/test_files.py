import pytest

from pair_agent.files import atomic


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
