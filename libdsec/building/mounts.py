"""The mounts of a RUN. Each is a layer over the step's image, which its snapshot leaves out."""

import contextlib
import csv
import dataclasses
from collections.abc import Mapping

from libdsec import rooted_paths
from libdsec.building import permissions, trees
from libdsec.building.context import Context
from libdsec.building.copying import FindImage
from libdsec.building.state import State
from libdsec.building.steps import Steps, key_of
from libdsec.building.trees import Entry, Tree
from libdsec.errors import InvalidArgument, Unsupported
from libdsec.image_directory import STEP_PREFIX

_SPELLINGS = {
    "dst": "target",
    "destination": "target",
    "src": "source",
    "readonly": "ro",
    "readwrite": "rw",
}
_OPTIONS = {
    "bind": {"source", "from", "ro", "rw"},
    "cache": {"id", "sharing", "source", "from", "ro", "rw", "mode", "uid", "gid"},
    "tmpfs": {"size"},
    "secret": {"id", "source", "env", "required", "mode", "uid", "gid"},
}
_DEFAULT_MODES = {"cache": "755", "tmpfs": "1777", "secret": "400"}
_MAX_LENGTH = 16 << 10
_OPAQUE = f"/{trees.WHITEOUT}{trees.WHITEOUT}.opq"


def placed_over(path: str, entries: list[Entry]) -> list[Entry]:
    """Return a layer's entries that put a tree at a path, and hide what an image has there."""
    trees.refuse_whiteouts(entries)
    if entries[0].info.isdir():
        entries = [*entries, trees.file(_OPAQUE, b"")]
    return [dataclasses.replace(each, path=path + each.path) for each in entries]


class Mount:
    """One `--mount`. Call `prepare` first, and `make_layer` only if the step is not cached."""

    def __init__(self, text: str, state: State, secrets: Mapping[str, str]) -> None:
        self.options: dict[str, str] = {}
        if len(text := state.expand(text)) > _MAX_LENGTH or "\n" in text or "\r" in text:
            raise InvalidArgument(f"a mount takes one line of up to {_MAX_LENGTH} characters")
        for part in next(csv.reader([text]), []):
            name, equals, value = part.partition("=")
            self.options[_SPELLINGS.get(name.lower(), name.lower())] = value if equals else "true"
        self.kind = self.options.pop("type", "bind")
        if self.kind not in _OPTIONS:
            raise Unsupported(f"DSec cannot honour a mount of the type {self.kind[:100]!r}")
        if unknown := self.options.keys() - {"target", *_OPTIONS[self.kind]}:
            raise Unsupported(f"DSec cannot honour {min(unknown)!r} in a {self.kind} mount")
        self.secret: str | None = None
        self.path = self.options.get("target", "")
        """Where it is mounted. This is empty for a secret that is absent, or is only a variable."""
        if self.kind == "secret":
            self._find_secret(secrets)
        elif not self.path:
            raise InvalidArgument("a mount needs a target")
        self.path = self.path and state.whole_path(self.path)
        self._origin: str | None = None
        self._trees: list[Tree] = []
        self.content = ""
        """A digest of what it shows, if the step's result is taken to depend on that."""
        self.missing_parents: list[str] = []
        """The directories above it that the image lacks."""

    def _is_on(self, option: str) -> bool:
        return self.options.get(option, "").lower() == "true"

    def _find_secret(self, secrets: Mapping[str, str]) -> None:
        name = self.options.get("id") or self.options.get("source") or self.path.rpartition("/")[2]
        if not name:
            raise InvalidArgument("a secret mount needs an id or a target")
        self.secret = secrets.get(name)
        if self.secret is None:
            if self._is_on("required"):
                raise InvalidArgument(f"the build has not been given the secret {name!r}")
            self.path = ""
        elif not self.path and "env" not in self.options:
            self.path = f"/run/secrets/{name}"

    @property
    def is_read_only(self) -> bool:
        if self.kind == "bind":
            return not self._is_on("rw") and self.options.get("ro") != "false"
        return self._is_on("ro")

    @property
    def cache_name(self) -> str:
        """The image that keeps a cache's content between steps, in its working directory."""
        return f"{STEP_PREFIX}cache-{key_of(self.options.get('id') or self.options['target'])}"

    async def prepare(self, steps: Steps, context: Context, find_image: FindImage) -> None:
        if origin := self.options.get("from"):
            self.content = self._origin = await find_image(origin)
        elif self.kind == "bind":
            source = self.options.get("source", "")
            self._trees = await steps.transport.blocking(lambda: context.trees(source))
            self.content = await steps.transport.blocking(lambda: trees.digest_of(self._trees))

    async def _locate(self, steps: Steps, image: str) -> None:
        place = await steps.locate(image, self.path)
        self.path = place["path"].decode(errors="surrogateescape")
        names = self.path.split("/")
        if not self.path or names[1] in ("dev", "proc", "sys"):
            raise Unsupported("DSec cannot mount at /, or in /dev, /proc or /sys")
        ends = range(len(names) - 1, place["existing"].count(b"/") + 1, -1)
        self.missing_parents = ["/".join(names[:end]) for end in ends]

    def _made_up(self) -> Entry:
        """Return the top of a mount that has no source."""
        ids = [permissions.number(self.options.get(name, "0")) for name in ("uid", "gid")]
        if ids[0] is None or ids[1] is None:
            raise InvalidArgument("a mount's uid and gid must be numbers")
        given = self.options.get("mode", _DEFAULT_MODES[self.kind])
        mode = permissions.changed_mode(given, 0, is_directory=False)
        if self.kind == "secret":  # Its content is written into the sandbox, and never stored.
            return trees.file("", b"", (ids[0], ids[1]), mode)
        return trees.directory("", (ids[0], ids[1]), mode)

    async def make_layer(self, steps: Steps, image: str) -> str:
        """Store the layer that shows the mount's content in place of what an image has there."""
        await self._locate(steps, image)
        origin, source = self._origin, self.options.get("source", "")
        if self.kind == "cache" and not steps.force and (kept := await steps.find(self.cache_name)):
            origin, source = kept.digest, rooted_paths.escape(kept.config["WorkingDir"])

        async def make(name: str) -> str:
            async with contextlib.AsyncExitStack() as held:
                found = self._trees
                if origin:
                    found = await held.enter_async_context(steps.read(origin, source))
                if len(found) != 1 and (self._origin or self.kind == "bind"):
                    raise InvalidArgument(f"there is no one {source!r} to mount")
                entries = found[0].entries if found else [self._made_up()]
                return await steps.add_layer(name, placed_over(self.path, entries))

        key = key_of("mount", self.kind, self.options, self.path, origin, source, self.content)
        return await steps.cached(key) or await make(STEP_PREFIX + key)
