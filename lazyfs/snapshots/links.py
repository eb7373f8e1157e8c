"""Decides where an agent's symbolic link may lead a grader."""

import contextlib
import os
import re
import stat
from collections.abc import Sequence

from dsec.lazyfs.layer_view import OWN_MOUNT_POINTS, LayerView, ancestors_of, is_within
from dsec.lazyfs.snapshots.inodes import Directory, descend

_NAMED_AS_TESTS = re.compile(r"/(_*tests?_*|test[_-][^/]*|[^/]*[_.-]tests?(\.\w+)?)(/|$)")
_ELF = b"\x7fELF"


class LinkTargets:
    """Knows what the grader has that the agent must not reach, and what the image offers anyone.

    `tests` are the layers that only the grader gets, and `agent` is the root of the agent's own
    sandbox. Every path that the methods take has had its links followed, except for its last name.
    """

    def __init__(
        self,
        image: LayerView,
        tests: LayerView,
        agent: Directory,
        hidden: Sequence[str],
        protected: Sequence[str],
        workdir: str,
    ) -> None:
        self._image = image
        self._tests = tests
        self._agent = agent
        self._hidden = {image.resolve(each) for each in hidden}
        self._of_the_task = {image.resolve(each) for each in (*protected, workdir)}

    def is_forbidden(self, path: str) -> bool:
        """Tell whether a path is hidden from the agent, or is a file or a link of the tests."""
        if is_within(path, self._hidden):
            return True
        if (test := self._tests.find(path)) and not stat.S_ISDIR(test.info.st_mode):
            return True
        found = self._image.find(path)
        if not (self._hidden and found and stat.S_ISREG(found.info.st_mode)):
            return False
        if found.info.st_nlink == 1:
            return False
        names = (name for each in self._image.linked_files() if path in each for name in each)
        return any(is_within(name, self._hidden) for name in names)

    def may_pass(self, path: str) -> bool:
        """Tell whether the grader has the image's own directory or link there, on a link's way."""
        found = self._image.find(path)
        # What the image has at a mount point says nothing about what the grader finds there.
        if not found or is_within(path, OWN_MOUNT_POINTS):
            return False
        # A directory of the tests would take the place of the image's link or file.
        return stat.S_ISDIR(found.info.st_mode) or not self._tests.find(path)

    def is_offered(self, path: str, uid: int, gid: int) -> bool:
        """Tell whether a link that this user made may lead to this path of the image.

        It must be a file that the user could have copied instead. A program always may. Any other
        file must be unchanged, and no part of the task, which is where an image keeps its tests.
        """
        found = self._image.find(path)
        if not found or not stat.S_ISREG(found.info.st_mode) or _NAMED_AS_TESTS.search(path):
            return False
        if not found.info.st_mode & stat.S_IROTH:
            return False
        if not all(self._may_enter(directory, uid, gid) for directory in ancestors_of(path)):
            return False
        with open(found.layers[0] + path, "rb") as file:
            if found.info.st_mode & 0o111 and file.read(len(_ELF)) == _ELF:
                return True
        return not is_within(path, self._of_the_task) and self._is_unchanged(path, found.info)

    def _may_enter(self, directory: str, uid: int, gid: int) -> bool:
        found = self._image.find(directory)
        assert found
        if uid == 0:
            return True
        if uid == found.info.st_uid:
            return bool(found.info.st_mode & stat.S_IXUSR)
        if gid == found.info.st_gid:
            return bool(found.info.st_mode & stat.S_IXGRP)
        return bool(found.info.st_mode & stat.S_IXOTH)

    def _is_unchanged(self, path: str, original: os.stat_result) -> bool:
        """An agent that forges the size and the time gains nothing: a grader has the original."""
        parent, _, name = path.rpartition("/")
        try:
            with contextlib.ExitStack() as stack:
                directory = descend(self._agent, parent, stack)
                info = os.stat(name, dir_fd=directory.fd, follow_symlinks=False)
        except (FileNotFoundError, NotADirectoryError):
            return False
        return (info.st_size, info.st_mtime_ns) == (original.st_size, original.st_mtime_ns)
