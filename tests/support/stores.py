"""Makes layers of known content, and a link to the store that a test can make fail."""

import hashlib
import itertools
import random
import threading
from types import SimpleNamespace

from dsec.tools.harness.slow_link import SlowLink
from libdsec import DSecContainerRunArgs

MIB = 1 << 20
_NUMBERS = itertools.count()


def new_name():
    return f"layer-{next(_NUMBERS)}"


def noise_layer(client, directory, sizes=(MIB,) * 12):
    """Publish a layer with files of new random bytes, as /data/000, /data/001 and so on.

    Return its name, digest and size, each file's line from sha256sum, and run arguments that use
    it.
    """
    directory.mkdir(exist_ok=True)
    sums = []
    for number, size in enumerate(sizes):
        (directory / f"{number:03}").write_bytes(data := random.SystemRandom().randbytes(size))
        sums.append(f"{hashlib.sha256(data).hexdigest()}  /data/{number:03}\n")
    name = new_name()
    digest = client.build_layer(directory, name, at="/data").digest
    args = DSecContainerRunArgs("debian", layers=[name])
    return SimpleNamespace(name=name, digest=digest, sums=sums, size=sum(sizes), args=args)


def checksums(sandbox, numbers=None, **options):
    """Return sha256sum's lines for the numbered files of a noise layer, or for all of them."""
    paths = "/data/*" if numbers is None else " ".join(f"/data/{n:03}" for n in numbers)
    result = sandbox.run_shell(f"sha256sum {paths}", **options)
    assert (result.exit_code, result.stderr) == (0, ""), result
    return result.stdout.splitlines(keepends=True)


def stored_bytes(store, kind="packs"):
    """Return the total size of the files of one kind in a store's directory."""
    return sum(path.stat().st_size for path in store.glob(f"{kind}/**/*") if path.is_file())


class FaultyLink(SlowLink):
    """A relay in front of the store, which a test can cut, stall or make corrupt data.

    `fault` is None, "cut", "stalled" or "corrupt". `spoiled` counts the pieces of data that a fault
    has affected.
    """

    def __init__(self):
        super().__init__(1e9, 0)
        self.fault = None
        self.spoiled = 0
        self.corrupt_one_in = 1
        self._flowing = threading.Event()
        self._flowing.set()

    def set(self, fault):
        self.fault = fault
        self._flowing.clear() if fault == "stalled" else self._flowing.set()
        if fault == "cut":
            self.drop_connections()

    def pass_on(self, data, *, is_answer):
        self.spoiled += self.fault in ("cut", "stalled")
        self._flowing.wait()
        if self.fault == "cut":
            raise OSError("the link is cut")
        is_content = is_answer and len(data) > 20_000
        if self.fault == "corrupt" and is_content and not random.randrange(self.corrupt_one_in):
            self.spoiled += 1
            data = data[:-100] + bytes([data[-100] ^ 1]) + data[-99:]
        return super().pass_on(data, is_answer=is_answer)
