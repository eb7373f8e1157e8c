"""The daemon mounts a container's own disk for a moment, each time that it looks at the changes."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

from libdsec import SandboxEnded
from support.nodes import wait_until


def test_looks_at_a_disk_disturb_neither_each_other_nor_its_removal(new_node):
    node = new_node()

    def keep_looking(sandbox):
        with contextlib.suppress(SandboxEnded):
            while sandbox.info().state != "ended":
                sandbox.events()

    with ThreadPoolExecutor() as pool:
        for _ in range(3):
            sandbox = node.run(disk_limit_mb=16)
            sandbox.write_file("/mine", b"kept")
            looks = [pool.submit(keep_looking, sandbox) for _ in range(4)]
            try:
                for _ in range(5):
                    with sandbox.fork(1)[0] as copy:
                        assert copy.read_file("/mine") == b"kept"
            finally:
                sandbox.stop()
            for each in looks:
                each.result()
    wait_until(lambda: not node.footprint()["files"])
