"""A download's local side, against streams that no honest aether would send."""

import contextlib
import os
import stat
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from libdsec import tree_entries
from libdsec._unpack import Unpacker


def entry(kind, name, target=b""):
    head = (
        tree_entries.HEADER.pack(kind | 0o7777, 0, 0, len(name), len(target), 0, 0) + name + target
    )
    return head + (b"\3\0\0\0new\0\0\0\0" if kind == stat.S_IFREG else b"")


NAMES = st.sampled_from([b"a", b"a", b"b", b"..", b".", b"", b"a/b", b"../outside/b", b"\0"])
TARGETS = st.sampled_from([b"..", b"../outside", b"../outside/b", b"../../outside", b"\0"])
PARTS = st.one_of(
    st.builds(entry, st.sampled_from([stat.S_IFREG, stat.S_IFDIR, stat.S_IFIFO]), NAMES),
    st.builds(entry, st.just(stat.S_IFLNK), NAMES, TARGETS),
    st.just(tree_entries.END_OF_DIRECTORY),
    st.binary(max_size=40),
)


@settings(max_examples=1000)
@given(st.lists(st.lists(PARTS, max_size=6), min_size=1, max_size=3), st.integers(1, 99))
def test_no_stream_reaches_outside_the_target(streams, size):
    with tempfile.TemporaryDirectory() as directory:
        top = Path(directory)
        (top / "outside").mkdir()
        (top / "outside/b").write_text("old")
        before, descriptors = (top / "outside").stat(), os.listdir("/proc/self/fd")
        for parts in streams:
            stream = b"".join([entry(stat.S_IFDIR, b""), *parts, tree_entries.END_OF_DIRECTORY])
            unpacker = Unpacker(bytes(top / "target"), max_bytes=100, max_entries=5)
            with contextlib.suppress(OSError), contextlib.closing(unpacker):
                for start in range(0, len(stream), size):
                    unpacker.feed(stream[start : start + size])
                unpacker.finish()
            with contextlib.suppress(OSError):
                tree_entries.decode_listing(stream)
        assert sorted(os.listdir(top)) == ["outside", "target"]
        assert ((top / "outside").stat(), (top / "outside/b").read_text()) == (before, "old")
        assert os.listdir("/proc/self/fd") == descriptors
        assert not [*top.rglob(".dsec-*")]


def test_a_stream_that_stops_early_is_an_error(tmp_path):
    with contextlib.closing(Unpacker(bytes(tmp_path / "file"), 100, 5)) as unpacker:
        unpacker.feed(entry(stat.S_IFREG, b"")[:-2])
        with pytest.raises(OSError, match="only part"):
            unpacker.finish()
    assert os.listdir(tmp_path) == []
