import os
import stat

import pytest

from bertpre import storage
from bertpre.errors import UserError


@pytest.mark.parametrize("mode", [0o600, 0o666])
def test_a_replaced_file_keeps_its_link_and_its_mode(tmp_path, mode):
    real, link = tmp_path / "real", tmp_path / "link"
    real.write_text("old")
    real.chmod(mode)
    link.symlink_to(real)
    storage.write_file(link, "new", follows_link=True)
    assert link.is_symlink()
    assert (real.read_text(), stat.S_IMODE(real.stat().st_mode)) == ("new", mode)


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with open(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        storage.write_file(tmp_path / "pipe", "new")
        assert reader.read() == b"new"


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    (tmp_path / "f").write_text("old")
    with pytest.raises(ZeroDivisionError), storage.new_file(tmp_path / "f") as file:
        file.write(b"half" * (1 // 0))
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_key_that_a_record_lacks_is_named_with_the_file(tmp_path):
    storage.write_record(tmp_path / "record.json", 1, {"outer": {"kept": 1}})
    record = storage.read_record(tmp_path / "record.json", 1, "")
    assert record == {"outer": {"kept": 1}}
    with pytest.raises(UserError, match=r"record\.json is damaged: it lacks the key 'lost'"):
        record["outer"]["lost"]


def test_a_link_in_a_run_is_replaced_and_what_it_points_to_stays(tmp_path):
    (tmp_path / "precious").write_text("mine")
    (tmp_path / "report.html").symlink_to(tmp_path / "precious")
    storage.write_file(tmp_path / "report.html", "new")
    assert (tmp_path / "precious").read_text() == "mine"
