"""Replacing a file atomically."""

import errno
import os
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from systems import WINDOWS, needs_symlinks, not_on_windows

from brograph.system.files import replacing


@pytest.fixture
def old(tmp_path):
    path = tmp_path / "out.bin"
    path.write_bytes(b"old")
    return path


def write(path, content=b"new"):
    with replacing(path) as draft:
        draft.write_bytes(content)


@not_on_windows("replaces no file that `open` holds")
def test_readers_see_the_old_file_until_the_end_and_keep_it_after(old):
    with open(old, "rb") as reader:
        with replacing(old) as draft:
            draft.write_bytes(b"new")
            assert old.read_bytes() == b"old"
        assert (reader.read(), old.read_bytes()) == (b"old", b"new")
    assert os.listdir(old.parent) == [old.name]


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), ValueError("bad"), OSError(errno.ENOSPC, "full")])
def test_a_failure_leaves_the_old_file_and_no_draft(old, failure):
    with pytest.raises(type(failure)), replacing(old) as draft:
        draft.write_bytes(b"ne")
        raise failure
    assert old.read_bytes() == b"old"
    assert os.listdir(old.parent) == [old.name]


def test_a_disk_found_full_only_when_syncing(old, monkeypatch):
    def no_space(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", no_space)
    with pytest.raises(OSError, match=r"No space left.*out\.bin"):
        write(old)
    assert old.read_bytes() == b"old"


@needs_symlinks
def test_a_symlink_stays_and_its_target_is_replaced(old, tmp_path):
    for target in (old, tmp_path / "absent"):
        link = tmp_path / f"link to {target.name}"
        link.symlink_to(target.name)
        write(link)
        assert link.is_symlink()
        assert target.read_bytes() == b"new"


@not_on_windows("has no modes")
def test_permissions_are_kept_or_follow_the_umask(old, tmp_path):
    old.chmod(0o604)
    previous = os.umask(0o027)
    try:
        write(old)
        write(tmp_path / ("n" * 255))
    finally:
        os.umask(previous)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (old, tmp_path / ("n" * 255))] == [0o604, 0o640]


def test_a_file_that_may_not_be_written_is_refused(old, monkeypatch):
    # Root may write anything, so a mode would not do. Windows goes by the mode.
    monkeypatch.setattr(os, "access", lambda path, mode: False)
    old.chmod(0o444)
    with pytest.raises(PermissionError, match=r"out\.bin"):
        write(old)
    assert old.read_bytes() == b"old"


def test_errors_name_the_path_that_was_given(tmp_path):
    if not WINDOWS:
        os.mkfifo(tmp_path / "pipe")
    for path, message in [
        (tmp_path / "absent" / "x", "No such file"),
        (tmp_path, "Is a directory"),
        *[(tmp_path / "pipe", "Not a regular file")] * (not WINDOWS),
    ]:
        with pytest.raises(OSError, match=message) as caught:
            write(path)
        assert caught.value.filename == str(path)


def test_an_error_about_another_file_keeps_its_name(old):
    with pytest.raises(FileNotFoundError, match="absent"), replacing(old):
        (old.parent / "absent").read_bytes()


KILLED = """
import os, signal, sys
from brograph.system.files import replacing
with replacing(sys.argv[1]) as draft:
    draft.write_bytes(b"ne")
    draft.with_name(".tmp of a library").touch()
    os.kill(os.getpid(), getattr(signal, "SIGKILL", 9))
"""


def test_the_next_save_clears_what_a_killed_one_left(old):
    assert subprocess.run([sys.executable, "-c", KILLED, old], timeout=120).returncode == (9 if WINDOWS else -9)
    assert len(os.listdir(old.parent)) == 2 and old.read_bytes() == b"old"
    write(old.with_name("other"))
    assert sorted(os.listdir(old.parent)) == ["other", old.name]


def test_both_files_stay_if_a_writer_was_killed_between_its_two_moves(old):
    (workshop := old.with_name(f".brograph-{'0' * 16}.tmp")).mkdir()
    for name in ("old", "draft"):
        (workshop / name).write_text(name)
    write(old)
    assert [(workshop / name).read_text() for name in ("old", "draft")] == ["old", "draft"]


@pytest.mark.skipif(not WINDOWS, reason="only Windows refuses")
def test_a_file_that_another_program_has_open_is_left_as_it_is(old):
    with open(old, "rb"), pytest.raises(PermissionError, match=r"Another program has it open.*out\.bin"):
        write(old)
    assert old.read_bytes() == b"old" and os.listdir(old.parent) == [old.name]


@pytest.mark.skipif(not WINDOWS, reason="only Windows keeps a file that is open")
def test_a_writer_outwaits_another_that_is_looking_at_its_lock(old, monkeypatch):
    with replacing(old) as draft:
        looking = os.open(draft.with_name("lock"), os.O_RDONLY)
        monkeypatch.setattr("time.sleep", lambda _: os.close(looking))
    assert os.listdir(old.parent) == [old.name]


def test_a_live_writers_draft_is_left_alone(old):
    with replacing(old) as draft:
        draft.write_bytes(b"slow")
        write(old)
    assert old.read_bytes() == b"slow"
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(write, [old] * 400))
    assert os.listdir(old.parent) == [old.name]
