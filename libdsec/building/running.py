"""RUN, which runs a command in a sandbox, and takes a snapshot of that."""

import contextlib
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from libdsec.args import DSecContainerRunArgs, NetworkRules, rules_to_wire
from libdsec.building.context import Context
from libdsec.building.copying import FindImage, with_directory
from libdsec.building.dockerfile import Instruction
from libdsec.building.mounts import Mount
from libdsec.building.state import State
from libdsec.building.steps import Steps, key_of
from libdsec.errors import InvalidArgument, SandboxEnded, Unsupported
from libdsec.image_directory import STEP_LABEL
from libdsec.results import Progress
from libdsec.sandbox import Sandbox

_IDLE_S = 60
"""How long a step's sandbox outlives a client that has died, and holds up equal builds."""
_LONGEST_BACKOFF_S = 0.5
_LONGEST_PAUSE_S = 2
_MEMORY_UP_TO_MB = 64 << 10
_SHOWN_BYTES = 4000
_LEAST_SECRET_BYTES = 4
_PROXY_ARGUMENTS = ("http_proxy", "https_proxy", "ftp_proxy", "no_proxy", "all_proxy")
_LINKS_OF_SERVICES = ("/etc/mavenrc", "/.cargo/config.toml")
SANDBOXS_OWN = ["/dev", "/proc", "/sys", "/etc/hosts", "/etc/hostname", "/etc/resolv.conf"]
"""A sandbox mounts these, and first makes those that the image lacks."""


class StepFailed(InvalidArgument):
    """A step's command has given an exit code other than 0."""

    def __init__(self, message: str, argv: Sequence[str] = (), exit_code: int = 1) -> None:
        super().__init__(message)
        self.argv = argv
        self.exit_code = exit_code


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    """What all the RUN instructions of a build have in common."""

    network_rules: NetworkRules
    build_args: Mapping[str, str]
    secrets: Mapping[str, str]


class Run:
    """One RUN instruction."""

    def __init__(
        self, steps: Steps, state: State, instruction: Instruction, settings: RunSettings
    ) -> None:
        self._steps = steps
        self._state = state
        self._settings = settings
        self._mounts = [Mount(x, state, settings.secrets) for x in instruction.all_flags("mount")]
        if instruction.flag("security") not in (None, "sandbox"):
            raise Unsupported("DSec cannot honour RUN --security=insecure")
        if instruction.flag("network") not in (None, "default", "none"):
            raise Unsupported("RUN --network can only be default or none")
        self._rules = {} if instruction.flag("network") == "none" else settings.network_rules
        self._script: tuple[str, str] | None = None
        """The path and the text of a here-document that names its own interpreter."""
        self._argv = instruction.json_words or [*state.shell, self._shell_text(instruction)]

    def _shell_text(self, instruction: Instruction) -> str:
        if not instruction.heredocs or instruction.text != instruction.heredocs[0].marker:
            return instruction.text + instruction.heredoc_text
        content = instruction.heredocs[0].content
        if not content.startswith("#!"):
            return content
        self._script = ("/dev/pipes/script", content)
        return self._script[0]

    async def apply(self, context: Context, find_image: FindImage) -> None:
        state = self._state
        for mount in self._mounts:
            await mount.prepare(self._steps, context, find_image)
        key = key_of(
            ["RUN", self._argv, self._script, rules_to_wire(self._rules)],
            [state.image, state.variables, state.workdir, state.config.get("User") or ""],
            [(each.kind, each.options, each.content) for each in self._mounts],
        )
        state.image = await self._steps.step(key, lambda name: self._make(name, key))

    async def _make(self, name: str, key: str) -> str:
        steps = self._steps
        image = self._state.image
        if self._state.workdir != "/":  # An earlier step may have removed it.
            image = await with_directory(steps, image, self._state.workdir, "")
        mounted = sorted((each for each in self._mounts if each.path), key=lambda each: each.path)
        layers = [await each.make_layer(steps, image) for each in mounted]
        writable = [each.path for each in mounted if not each.is_read_only]
        # Protection would cover the mounts within. What is written there is discarded all the same.
        protected = [
            each.path
            for each in mounted
            if each.is_read_only and not any(x.startswith(f"{each.path}/") for x in writable)
        ]
        secrets = [each.secret for each in self._mounts if each.secret]
        args = DSecContainerRunArgs(
            image,
            layers=layers,
            protected_paths=protected,
            network_rules=self._rules,
            secrets=[each for each in secrets if len(each.encode()) >= _LEAST_SECRET_BYTES],
            init_user="0",
            workdir="/",
            hostname="build",
            labels={STEP_LABEL: key},
            ttl_running_stop=_IDLE_S,
            memory_up_to_mb=_MEMORY_UP_TO_MB,
        )
        while True:
            await self._wait_for_others(key)
            if digest := await steps.cached(key):
                return digest
            async with await steps.client.run_container(args) as sandbox:
                if await self._count_sandboxes(key) <= 1:
                    return await steps.cached(key) or await self._make_in(sandbox, name, mounted)
            await steps.transport.sleep(random.uniform(0, _LONGEST_BACKOFF_S))

    async def _count_sandboxes(self, key: str) -> int:
        """Count the sandboxes that do this step, on any node.

        Each build counts after it has made its own, so of two at once, at least one gives way.
        """
        if self._steps.force:
            return 0
        return len(await self._steps.client.list(labels={STEP_LABEL: key}))

    async def _wait_for_others(self, key: str) -> None:
        pause_s = 0.05
        while await self._count_sandboxes(key):
            self._steps.on_progress(Progress("waiting for another build"))
            await self._steps.transport.sleep(pause_s)
            pause_s = min(1.5 * pause_s, _LONGEST_PAUSE_S)

    async def _make_in(self, sandbox: Sandbox, name: str, mounted: list[Mount]) -> str:
        try:
            await self._run(sandbox)
            return await self._snapshot(sandbox, name, mounted)
        except SandboxEnded as error:
            if error.fault != "agent":
                raise
            raise InvalidArgument(f"the step ended its sandbox: {error}") from None

    async def _run(self, sandbox: Sandbox) -> None:
        given = self._settings.build_args
        variables = {name: given[name] for name in given if name.lower() in _PROXY_ARGUMENTS}
        variables |= self._state.variables
        for mount in self._mounts:
            if mount.secret is not None and mount.path:
                await sandbox.write_file(mount.path, mount.secret)
            if mount.secret is not None and "env" in mount.options:
                variables[mount.options["env"]] = mount.secret
        if self._script:
            await sandbox.write_file(*self._script, mode=0o755)
        tail = bytearray()

        def on_output(stream: str, data: bytes) -> None:
            self._steps.on_output(data)
            tail.extend(data)
            del tail[:-_SHOWN_BYTES]

        result = await sandbox.exec(
            self._argv,
            env=variables,
            cwd=self._state.workdir,
            user=self._state.config.get("User") or "0",
            merge_stderr=True,
            on_output=on_output,
        )
        if result.exit_code != 0:
            output = (tail + result.stdout_bytes + result.stderr_bytes).decode(errors="replace")
            cause = ", after a kill for memory" if result.oom_kills else ""
            message = f"the step ended with:\n{output.strip()}\nexit status {result.exit_code}"
            raise StepFailed(message + cause, self._argv, result.exit_code)

    async def _snapshot(self, sandbox: Sandbox, name: str, mounted: list[Mount]) -> str:
        left_out = [each.path for each in mounted]
        parents = {parent for each in mounted for parent in each.missing_parents}
        for mount in mounted:
            try:
                await sandbox.stat(mount.path, follow_symlinks=False)
            except OSError:  # Its content, which may be a secret, would be stored somewhere else.
                raise InvalidArgument(
                    f"the step has moved or removed the mount {mount.path}"
                ) from None
            if mount.kind == "cache" and not mount.is_read_only:
                await self._steps.pack(sandbox, mount.cache_name, only=mount.path)
        for path in _LINKS_OF_SERVICES if self._rules else ():
            with contextlib.suppress(OSError):
                link = await sandbox.stat(path, follow_symlinks=False)
                if (link.link_target or "").startswith("/dev/.dsec/"):
                    left_out.append(path)
                    parents |= {path.rpartition("/")[0]} - {"/etc"}
        for parent in sorted(parents, reverse=True):  # These stay only if the step has used them.
            with contextlib.suppress(OSError):
                names = [each.name for each in await sandbox.list_dir(parent)]
                if all(f"{parent}/{each}" in left_out for each in names):
                    left_out.append(parent)
        return await self._steps.pack(sandbox, name, without=[*left_out, *SANDBOXS_OWN])
