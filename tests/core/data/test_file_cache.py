"""A node's cache of fetched files."""

import hashlib
import random
from contextlib import ExitStack

import pytest

from uniorch.core.data.file_cache import LIMIT_VARIABLE, FileCache
from uniorch.core.errors import UnavailableError

SIZE = 2 << 20


class Source:
    """Random contents by name, and how many bytes of them were fetched."""

    def __init__(self, cache):
        self.cache, self.fetched_bytes = cache, 0

    def place(self, name, folder, cut_at=None):
        content = random.Random(name).randbytes(SIZE)
        digest = hashlib.sha256(content).hexdigest()

        def fetch(partial):
            with partial.open("ab") as file:
                self.fetched_bytes += file.write(content[file.tell() : cut_at])
            if cut_at:
                raise ConnectionError

        before = self.fetched_bytes
        self.cache.make_room({digest: SIZE}, name)
        self.cache.place(digest, SIZE, folder / name, fetch, lambda: None)
        assert (folder / name).read_bytes() == content
        return self.fetched_bytes - before


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setenv(LIMIT_VARIABLE, str(2.5 * SIZE / (1 << 30)))
    return Source(FileCache(tmp_path / "team"))


def test_a_file_is_fetched_once_goes_on_where_it_broke_off_and_is_fetched_again_if_damaged(source):
    with ExitStack() as held:
        first, second = (source.cache.working_folder(held) for _ in range(2))
        with pytest.raises(ConnectionError):
            source.place("a", first, cut_at=1000)
        assert [source.place("a", folder) for folder in (first, second)] == [SIZE - 1000, 0]
        with (first / "a").open("r+b") as file:
            file.write(b"damage")
    source.cache.sweep()
    assert not first.exists() and not second.exists()
    with ExitStack() as held:
        assert source.place("a", source.cache.working_folder(held)) == SIZE
    assert source.cache.folder.stat().st_mode & 0o077 == 0


def test_the_limit_spares_what_is_in_use_and_then_evicts_what_was_used_longest_ago(source):
    with ExitStack() as held:
        folder = source.cache.working_folder(held)
        assert [source.place(name, folder) for name in "abc"] == [SIZE] * 3
        source.cache.sweep()
        assert [source.place(name, folder) for name in "bac"] == [0] * 3
    source.cache.sweep()
    with ExitStack() as held:
        folder = source.cache.working_folder(held)
        assert [source.place(name, folder) for name in "acb"] == [0, 0, SIZE]
        with pytest.raises(UnavailableError, match=r"huge needs 1024\.0 TiB in .*team, where .* are free"):
            source.cache.make_room({"0" * 64: 1 << 50}, "huge")
