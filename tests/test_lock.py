import errno
import re
import shutil
import time

import pytest

from bertpre import storage
from bertpre.errors import UserError
from bertpre.storage import LOCK_NAME, locked

fcntl = pytest.importorskip("fcntl")


@pytest.fixture
def no_flock(monkeypatch):
    """As on Lustre, which cannot swap two names in one step either."""

    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", refuse)
    cannot_swap = (lambda *_: errno.EINVAL, 2)
    monkeypatch.setattr("filelock._filesystem._exchange._rename_call", lambda: cannot_swap)
    monkeypatch.setattr(storage, "_HEARTBEAT_SECONDS", 0.1)


def test_a_second_holder_is_refused_with_the_file_and_the_fix(tmp_path):
    message = f"{re.escape(str(tmp_path / LOCK_NAME))}.*Stop it"
    with locked(tmp_path), pytest.raises(UserError, match=message), locked(tmp_path):
        pass
    with locked(tmp_path):
        pass


def test_without_flock_a_live_holder_keeps_the_lock(no_flock, tmp_path):
    test_a_second_holder_is_refused_with_the_file_and_the_fix(tmp_path)


def test_without_flock_another_node_takes_over_from_a_killed_job(no_flock, tmp_path, monkeypatch):
    monkeypatch.setattr("socket.gethostname", lambda: "node1")
    with locked(tmp_path / "live"):
        killed = shutil.copytree(tmp_path / "live", tmp_path / "killed")  # what a kill leaves
    monkeypatch.setattr("socket.gethostname", lambda: "node2")
    start = time.monotonic()
    with locked(killed):
        assert time.monotonic() - start > 0.5  # it did find a holder, and waited


def test_without_flock_the_file_that_marks_a_run_stays(no_flock, tmp_path):
    with locked(tmp_path):
        pass
    assert (tmp_path / LOCK_NAME).is_file()


def test_an_error_in_the_block_is_not_blamed_on_the_lock(no_flock, tmp_path):
    with pytest.raises(OSError, match="mine"), locked(tmp_path):
        raise OSError(errno.ENOSYS, "mine")


def test_a_folder_that_cannot_be_made_is_explained(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="cannot be written to"), locked(tmp_path / "file" / "run"):
        pass
