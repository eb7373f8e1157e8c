"""Goes through a Dockerfile's stages, and stores the image that one of them comes to."""

import copy
import re
from collections.abc import Mapping
from pathlib import Path

from libdsec.args import NetworkRules
from libdsec.building import copying, dockerfile
from libdsec.building.context import Context, open_context
from libdsec.building.dockerfile import Dockerfile, Instruction, at_line
from libdsec.building.running import Run, RunSettings
from libdsec.building.state import State
from libdsec.building.steps import Steps, key_of
from libdsec.errors import DSecError, InvalidArgument, Unsupported
from libdsec.image_variables import DEFAULT_PATH, set_variables, variables_in
from libdsec.results import ImageInfo

NAME_PREFIX = "dsec-build:"
_OPEN_NETWORK: NetworkRules = {"*": True}
_MAX_STAGE_DEPTH = 64
_SHOWN_CHARACTERS = 200


def texts(name: str, given: object) -> dict[str, str]:
    """Check an argument that maps names to text."""
    if not isinstance(given or {}, Mapping):
        raise InvalidArgument(f"{name} must map names to text")
    found = dict(given) if isinstance(given, Mapping) else {}
    for key, value in found.items():
        is_text = isinstance(key, str) and isinstance(value, str) and "\0" not in key + value
        if not is_text or not key or "=" in key:
            raise InvalidArgument(f"{name} must map names to text, unlike {key!r}")
    return found


def rules_of(network: str | None, rules: NetworkRules | None) -> NetworkRules:
    if network not in (None, "default", "private", "host", "bridge", "none"):
        raise Unsupported(f"DSec cannot give a build the network {network!r}; use network_rules")
    if network == "none":
        if rules:
            raise InvalidArgument('give network="none" or network_rules, and not both')
        return {}
    return _OPEN_NETWORK if rules is None else rules


class _Builder:
    """Builds the stages of one Dockerfile, each when it is first needed."""

    def __init__(
        self,
        steps: Steps,
        context: Context,
        file: Dockerfile,
        settings: RunSettings,
        architecture: str,
    ) -> None:
        self._steps = steps
        self._context = context
        self._file = file
        self._settings = settings
        self._built: dict[int, State] = {}
        self._under_way: list[int] = []
        self._platform = f"linux/{architecture}"
        values = {"PLATFORM": self._platform, "OS": "linux", "ARCH": architecture, "VARIANT": ""}
        known = {side + name: values[name] for side in ("BUILD", "TARGET") for name in values}
        self._outer = State("", {}, file.escape, known)
        for instruction in file.arguments:
            with at_line(instruction.line):
                self._outer.declare(instruction, settings.build_args, {})

    def number_of(self, name: str) -> int | None:
        names = [each.name for each in self._file.stages]
        return names.index(name.lower()) if name.lower() in names else None

    async def _find_image(self, name: str) -> str:
        """Return the image that a `--from` names."""
        number = self.number_of(name)
        if re.fullmatch("[0-9]{1,9}", name) and (number := int(name)) >= len(self._file.stages):
            raise InvalidArgument(f"there is no stage {name}")
        if number is not None:
            return (await self.stage(number)).image
        return (await self._steps.base(name)).digest

    async def _start(self, number: int) -> State:
        """Return the state in which a stage's FROM leaves it, before any trigger."""
        stage = self._file.stages[number]
        platform = self._outer.expand(stage.start.flag("platform") or "") or self._platform
        if not f"{platform}/".replace("x86_64", "amd64").startswith(f"{self._platform}/"):
            raise Unsupported(f"it asks for {platform}, and the node is {self._platform}")
        base = self._outer.expand(stage.base)
        earlier = self.number_of(base)
        if earlier is not None and earlier < number:
            state = (await self.stage(earlier)).for_next_stage()
        elif base == "scratch":
            state = State(await self._steps.empty(), {}, self._file.escape)
        else:
            image = await self._steps.base(base)
            state = State(image.digest, copy.deepcopy(image.config), self._file.escape)
        if "PATH" not in variables_in(state.config):
            set_variables(state.config, {"PATH": DEFAULT_PATH})
        return state

    def _show(self, instruction: Instruction, line: int) -> None:
        self._steps.say(f"[{line}] {' '.join(instruction.source.split())[:_SHOWN_CHARACTERS]}")

    async def _apply(self, state: State, instruction: Instruction) -> None:
        steps, settings = self._steps, self._settings
        match instruction.name:
            case "RUN":
                run = Run(steps, state, instruction, settings)
                await run.apply(self._context, self._find_image)
            case "COPY" | "ADD":
                is_open = settings.network_rules == _OPEN_NETWORK
                step = copying.Copy(steps, self._context, state, instruction, may_download=is_open)
                await step.apply(self._find_image)
            case "WORKDIR":
                await copying.set_workdir(steps, state, instruction)
            case "ARG":
                state.declare(instruction, settings.build_args, self._outer.arguments)
            case _:
                state.apply(instruction)

    async def stage(self, number: int) -> State:
        if number in self._built:
            return self._built[number]
        if number in self._under_way:
            raise InvalidArgument("the stages depend on each other")
        if len(self._under_way) == _MAX_STAGE_DEPTH:
            raise InvalidArgument(f"stages can depend on each other {_MAX_STAGE_DEPTH} deep")
        self._under_way.append(number)
        stage = self._file.stages[number]
        with at_line(stage.start.line):
            state = await self._start(number)
            self._show(stage.start, stage.start.line)
            triggers = [*map(dockerfile.parse_trigger, state.config.pop("OnBuild", None) or ())]
        numbered = [(stage.start.line, each) for each in triggers]
        numbered += [(each.line, each) for each in stage.instructions]
        for line, instruction in numbered:
            self._show(instruction, line)
            with at_line(line):
                await self._apply(state, instruction)
        self._under_way.pop()
        self._built[number] = state
        return state


async def _build(
    steps: Steps,
    context: Context,
    text: str,
    name: str | None,
    target: str | None,
    settings: RunSettings,
) -> ImageInfo:
    file = await steps.transport.blocking(lambda: dockerfile.parse(text))
    named = await steps.find(name) if name else None  # The node checks the name, before any work.
    builder = _Builder(steps, context, file, settings, await steps.architecture())
    number = builder.number_of(target) if target else len(file.stages) - 1
    if number is None:
        raise InvalidArgument(f"it has no stage {target!r}")
    state = await builder.stage(number)
    source = NAME_PREFIX + key_of(state.image, state.config)[:32]
    stored = named if name else await steps.find(source)
    if stored and stored.source == source:
        return stored
    return await steps.name_image(name or source, state.image, state.config, source)


async def build_image(
    steps: Steps,
    directory: Path,
    file: Path | None,
    name: str | None,
    target: str | None,
    settings: RunSettings,
) -> ImageInfo:
    """Build a Dockerfile, and name it and the line in any error."""
    try:
        context, path, text = await steps.transport.blocking(lambda: open_context(directory, file))
        try:
            return await _build(steps, context, text, name, target, settings)
        except DSecError as error:
            error.args = (f"cannot build {path}: {error}",)
            raise
    except OSError as error:
        raise InvalidArgument(f"cannot build {directory}: {error}") from None
