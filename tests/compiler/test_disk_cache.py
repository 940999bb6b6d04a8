import errno
import hashlib
import multiprocessing
import os
import random

import pytest
from systems import WINDOWS, needs_symlinks, not_on_windows

from brograph.compiler.disk_cache import DiskCache

KIB = 1024


def key(number):
    return hashlib.sha256(str(number).encode()).hexdigest()


def entry(cache, number):
    return cache.folder / f"{key(number)}.bgcache"


@pytest.fixture
def cache(tmp_path):
    return DiskCache(tmp_path / "not" / "yet")


@pytest.mark.parametrize("data", [b"", b"code", random.Random(0).randbytes(300_000)], ids=["empty", "short", "long"])
def test_an_entry_comes_back(cache, data):
    assert cache.get(key(0)) is None
    assert cache.usage() == (0, 0)
    cache.put(key(0), b"replaced")
    cache.put(key(0), data)
    assert DiskCache(cache.folder).get(key(0)) == data
    assert cache.get(key(1)) is None
    assert cache.usage() == (1, entry(cache, 0).stat().st_size)


@pytest.mark.parametrize("bad", ["", "../up", "abc\n", "xyz", "a" * 129])
def test_a_key_must_be_a_digest(cache, bad):
    with pytest.raises(ValueError, match="hex digest"):
        cache.get(bad)
    with pytest.raises(ValueError, match="hex digest"):
        cache.put(bad, b"")


def test_any_cut_or_flipped_bit_is_a_miss_until_it_is_replaced(cache):
    cache.put(key(0), b"object code")
    whole = entry(cache, 0).read_bytes()
    cuts = [whole[:length] for length in range(len(whole))]
    flips = [(int.from_bytes(whole) ^ 1 << bit).to_bytes(len(whole)) for bit in range(8 * len(whole))]
    for damaged in [*cuts, *flips, whole + b"\0"]:
        entry(cache, 0).write_bytes(damaged)
        assert cache.get(key(0)) is None
    cache.put(key(0), b"object code")
    assert cache.get(key(0)) == b"object code"


def test_an_entry_under_another_name_is_a_miss(cache):
    cache.put(key(0), b"code")
    entry(cache, 0).rename(entry(cache, 1))
    assert cache.get(key(1)) is None


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(os.mkdir, id="dir"),
        pytest.param(lambda path: os.mkfifo(path), id="pipe", marks=not_on_windows("has no pipes in folders")),
        pytest.param(lambda path: os.symlink(path, path), id="link", marks=needs_symlinks),
    ],
)
def test_other_kinds_of_file_in_the_way_are_misses(cache, make):
    cache.folder.mkdir(parents=True)
    make(entry(cache, 0))
    make(cache.folder / "tally.bgcache")
    assert cache.get(key(0)) is None
    cache.put(key(0), b"code")
    cache.put(key(1), b"code")
    assert cache.get(key(1)) == b"code"
    assert not list(cache.folder.glob("*.tmp"))


def test_a_folder_that_cannot_be_made_is_only_a_miss(tmp_path):
    (tmp_path / "file").touch()
    cache = DiskCache(tmp_path / "file" / "cache")
    cache.put(key(0), b"code")
    cache.clear()
    assert cache.get(key(0)) is None
    assert cache.usage() == (0, 0)


@pytest.mark.skipif(WINDOWS or os.geteuid() == 0, reason="a folder's mode stops neither root nor Windows")
def test_a_read_only_folder_still_gives_hits(cache):
    cache.put(key(0), b"old")
    cache.folder.chmod(0o555)
    try:
        cache.put(key(1), b"new")
        assert (cache.get(key(0)), cache.get(key(1))) == (b"old", None)
    finally:
        cache.folder.chmod(0o755)


def test_a_failed_write_leaves_the_old_entry_and_no_draft(cache, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    cache.put(key(0), b"old")
    monkeypatch.setattr(os, "replace", refuse)
    monkeypatch.setattr(os, "utime", refuse)
    cache.put(key(0), b"new")
    assert cache.get(key(0)) == b"old"
    assert not list(cache.folder.glob("*.tmp"))


def test_the_least_recently_used_entries_make_room(tmp_path):
    cache = DiskCache(tmp_path, limit_bytes=40 * KIB)
    for number in range(100):
        cache.put(key(number), bytes(2000))
        assert cache.get(key(0)) is not None
        assert cache.usage()[1] <= cache.limit_bytes
    kept = [number for number in range(1, 100) if entry(cache, number).exists()]
    assert len(kept) >= 15
    assert kept == list(range(100 - len(kept), 100))


def test_an_entry_over_the_limit_evicts_nothing(tmp_path):
    cache = DiskCache(tmp_path, limit_bytes=4 * KIB)
    cache.put(key(0), b"small")
    cache.put(key(1), bytes(4 * KIB))
    assert (cache.get(key(0)), cache.get(key(1))) == (b"small", None)


def test_the_limit_holds_when_the_tally_is_lost(tmp_path):
    cache = DiskCache(tmp_path, limit_bytes=20 * KIB)
    for number in range(50):
        cache.put(key(number), bytes(2000))
        (tmp_path / "tally.bgcache").unlink()
        assert cache.usage()[1] <= cache.limit_bytes


def test_a_put_seldom_lists_the_folder(tmp_path, monkeypatch):
    listings, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda folder: listings.append(folder) or scandir(folder))
    cache = DiskCache(tmp_path, limit_bytes=200 * KIB)
    for number in range(400):
        cache.put(key(number), b"code")
    assert 1 < len(listings) < 10


def test_only_abandoned_drafts_are_swept(tmp_path):
    old, recent = (tmp_path / f"{key(number)}.bgcache.{'0' * 16}.tmp" for number in (0, 1))
    old.touch()
    recent.touch()
    os.utime(old, (0, 0))
    DiskCache(tmp_path).put(key(2), b"code")
    assert (old.exists(), recent.exists()) == (False, True)


def test_clearing_and_eviction_spare_other_files(tmp_path):
    others = {"notes.txt", key(0), "model.bgcache"}
    for name in others:
        (tmp_path / name).write_bytes(bytes(9 * KIB))
    cache = DiskCache(tmp_path, limit_bytes=4 * KIB)
    for number in range(9):
        cache.put(key(number), b"code")
    cache.clear()
    assert set(os.listdir(tmp_path)) == others


def content(number):
    return random.Random(number).randbytes(20_000)


def share(cache, seed, start):
    order, hits = random.Random(seed), 0
    start.wait(60)
    for number in order.choices(range(40), k=400):
        found = cache.get(key(number))
        assert found in (None, content(number))
        hits += found is not None
        if found is None or order.random() < 0.3:
            cache.put(key(number), content(number))
    assert hits


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")
@pytest.mark.parametrize("limit_bytes", [2**30, 400 * KIB], ids=["roomy", "evicting"])
def test_eight_processes_fill_one_cache(tmp_path, limit_bytes):
    cache, context = (
        DiskCache(tmp_path / "new", limit_bytes),
        multiprocessing.get_context("spawn" if WINDOWS else "fork"),
    )
    start = context.Barrier(8)
    sharers = [context.Process(target=share, args=(cache, seed, start), daemon=True) for seed in range(8)]
    for sharer in sharers:
        sharer.start()
    for sharer in sharers:
        sharer.join(60)
    assert [sharer.exitcode for sharer in sharers] == [0] * 8
    assert not list(cache.folder.glob("*.tmp"))
    found = [cache.get(key(number)) for number in range(40)]
    assert all(data in (None, content(number)) for number, data in enumerate(found))
    assert cache.usage()[0] == sum(data is not None for data in found)
    if limit_bytes == 2**30:
        assert None not in found
    else:
        # Puts that overlap an eviction can be miscounted until the next one.
        assert cache.usage()[1] < 1.5 * limit_bytes
