"""The arguments of each operation, with their types, their checks and their defaults.

A field's name is its key on the wire. `decoding` explains how to read the annotations.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Annotated, get_args

from libdsec import checks, wire
from libdsec.errors import InvalidArgument
from libdsec.protocol import fields
from libdsec.protocol.decoding import EMPTY_IS_ABSENT, NIL_IS_ABSENT, Check, Request
from libdsec.results import Outcome

QOS_CLASSES = ("best_effort", "latency_sensitive")
POINTER_BUTTONS = ("left", "middle", "right", "wheel-up", "wheel-down")
POINTER_ACTIONS = ("move", "press", "release", "click")
EMPTY: Mapping[str, str] = MappingProxyType({})

Flag = Annotated[bool, checks.flag]
Text = Annotated[str, checks.text]
OptionalText = Annotated[str | None, checks.text, NIL_IS_ABSENT]
Offset = Annotated[int, Check(checks.integer, 0, fields.MAX_OFFSET)]
Limit = Annotated[Offset, NIL_IS_ABSENT]
Timeout = Annotated[float | None, checks.seconds, NIL_IS_ABSENT]
Moment = Annotated[float, Check(checks.number, 0, math.inf), NIL_IS_ABSENT]
Duration = Annotated[float, Check(checks.number, 0, math.inf)]
Script = Annotated[bytes, Check(checks.word, fields.MAX_SCRIPT_BYTES, label="command")]
User = Annotated[str | int | None, fields.user, NIL_IS_ABSENT]
Patterns = Annotated[Sequence[str], fields.patterns, NIL_IS_ABSENT]
LayerNames = Annotated[Sequence[str], fields.layer_names, NIL_IS_ABSENT]
Nested = Annotated[Mapping[str, object], fields.nested_map]
Unchecked = Annotated[object, fields.unchecked]


class NoArguments(Request):
    """The request of an operation that takes no arguments."""


# The node and its sandboxes


class Drain(Request):
    """Turn draining on or off. `stop` also ends all the node's sandboxes."""

    enabled: Flag
    stop: Flag = False


class Create(Request):
    """Make a sandbox from the run arguments in `args`. `progress` asks for EVENT frames."""

    backend: Text
    args: Nested
    timeout: Timeout = None
    progress: Annotated[bool, fields.truth] = False


class Restore(Request):
    """Make a sandbox from the VM that was saved under `name`."""

    name: Text
    timeout: Timeout = None


class Abandon(Request):
    """Cancel a request that an earlier daemon had. `id` is its sandbox, or None for a create."""

    id: OptionalText = None
    request: Annotated[bytes, fields.request_id]


class ListSandboxes(Request):
    """List the sandboxes that are in `job` and have all of `labels`."""

    job: OptionalText = None
    labels: Annotated[Mapping[str, str], checks.labels, EMPTY_IS_ABSENT] = EMPTY
    include_ended: Flag = False


class OnJob(Request):
    """A request about all the sandboxes of a job."""

    job: Annotated[str, Check(checks.text, 256)]


class OnSandbox(Request):
    """A request about one sandbox, which is named by its id or a unique prefix of that."""

    id: Annotated[str, fields.sandbox_id]


class Stats(OnSandbox):
    """Measure what a sandbox has used. `disk` says whether to measure its disk, which is slow."""

    disk: Flag = True


class RecordReward(OnSandbox):
    """Note the reward that the trainer has given a sandbox, whether or not that has ended."""

    value: Annotated[float, Check(checks.number, -fields.MAX_REWARD, fields.MAX_REWARD)]
    details: Annotated[Mapping[str, object], fields.reward_details, EMPTY_IS_ABSENT] = EMPTY


class Summaries(Request):
    """List the sandboxes that are in all of `categories`. Each shard gives `limit` for each job."""

    job: OptionalText = None
    categories: Annotated[Sequence[str], fields.category_names, EMPTY_IS_ABSENT] = ()
    since: Moment = 0
    until: Moment = math.inf
    limit: Annotated[int, Check(checks.integer, 1, fields.MAX_OFFSET), NIL_IS_ABSENT] = (
        fields.MAX_OFFSET
    )


class JobCategories(Request):
    """Count one job's categories, and give `max_ids` of each. With no job, count those of all."""

    job: OptionalText = None
    max_ids: Limit = fields.MAX_OFFSET


class Diff(OnSandbox):
    """List a sandbox's changes under `paths`, or all. `with_content` adds the text of its files."""

    paths: Annotated[Sequence[bytes], Check(fields.paths, 256), EMPTY_IS_ABSENT] = ()
    with_content: Flag = False


class SetNetworkRules(OnSandbox):
    """Replace a sandbox's network rules."""

    rules: Unchecked


class ReadTrajectory(Request):
    """Read the page of a sandbox's log that begins at `offset`. `follow` waits for one."""

    id: Text
    offset: Offset = 0
    follow: Flag = False


# Commands and sessions


class Command(Request):
    """What to run: shell text in `script`, or else a program and its arguments in `argv`."""

    argv: Annotated[Sequence[bytes], fields.argv, NIL_IS_ABSENT] = ()
    script: Annotated[
        bytes | None, Check(checks.word, fields.MAX_SCRIPT_BYTES, label="command")
    ] = None

    def check_together(self) -> None:
        if self.script is None and not self.argv:
            fields.argv("argv", None)  # This raises the error for a missing argv.


class ProgramOptions(Request):
    """Where, with which further variables and as whom a program starts."""

    cwd: Annotated[bytes, checks.word] = b"."
    env: Annotated[Mapping[str, str], fields.command_environment] = EMPTY
    user: User = None


class InlineInput(Request):
    """Input that comes in the request itself. None means that there is no input."""

    input: Annotated[bytes | None, fields.inline_input] = None


class StreamedInput(InlineInput):
    """Input that begins in the request and, with `more_input`, goes on in stream 0."""

    more_input: Flag = False


class CommandOptions(InlineInput):
    """A command's limits. With `live`, output is passed on as it comes and none is dropped."""

    timeout: Annotated[float | None, checks.seconds] = None
    merge_stderr: Flag = False
    max_output_bytes: Annotated[int, Check(checks.integer, 0, fields.MAX_OUTPUT_BYTES)] = (
        fields.DEFAULT_OUTPUT_BYTES
    )
    live: Flag = False


class Run(StreamedInput, CommandOptions, ProgramOptions, Command, OnSandbox):
    """Run a command to its end."""


class Spawn(CommandOptions, ProgramOptions, Command, OnSandbox):
    """Start a process that outlives the call. `pty` gives it a terminal of (rows, columns).

    When a process with the `role` "init" ends, all others are killed. A "member" needs one to run.
    """

    pty: Annotated[tuple[int, int] | None, fields.terminal_size] = None
    role: Annotated[str | None, Check(checks.choice, ("init", "member")), NIL_IS_ABSENT] = None


class OpenSession(ProgramOptions, OnSandbox):
    """Start a lasting shell, which has `timeout` seconds to become ready."""

    timeout: Annotated[float, checks.seconds] = 120


class OnSession(OnSandbox):
    """A request about one of a sandbox's sessions."""

    session: Text


class RunInSession(StreamedInput, CommandOptions, OnSession):
    """Run shell text in a session."""

    script: Script


# Processes and connections


class OnTarget(OnSandbox):
    """A request about a process, a session or a connection, whose id is `target`."""

    target: Text


class Wait(OnTarget):
    """Wait for a process to end."""

    timeout: Annotated[float, Check(checks.number, 0, checks.MAX_SECONDS), NIL_IS_ABSENT] = math.inf


class Read(Wait):
    """Wait for the output that a process or a connection has at `offset`, and read it."""

    stream: Annotated[int, Check(checks.integer, wire.STDOUT, wire.STDERR)]
    offset: Offset
    max_bytes: Annotated[int, Check(checks.integer, 1, fields.MAX_OFFSET)]


class ReadBoth(OnTarget):
    """Read both outputs of a process, in the order of their arrival. `wait` waits for some."""

    stdout_offset: Offset
    stderr_offset: Offset
    wait: Flag = False


class InitStatus(OnSandbox):
    """Describe a container and its init processes. `wait` waits for the one that runs to end."""

    wait: Flag = False
    with_note: Flag = False


class SetNote(OnSandbox):
    """Keep a text with a container, for as long as that runs."""

    note: Annotated[str, Check(checks.text, fields.MAX_NOTE_BYTES)]


class Write(StreamedInput, OnTarget):
    """Write to a process or a connection. `close` then ends its input."""

    close: Flag = False


class Signal(OnTarget):
    """Send a signal to a process, or with `group` to its whole process group."""

    signal: Annotated[str | int, fields.signal]
    group: Flag = False


class Resize(OnTarget):
    """Give a process's terminal a new size, as (rows, columns)."""

    size: Annotated[tuple[int, int], fields.terminal_size]


class Connect(OnSandbox):
    """Connect to a port on a sandbox's loopback."""

    port: Annotated[int, Check(checks.integer, 1, 65535)]


class Http(StreamedInput, Connect):
    """Make one HTTP request to a port. The input is its body, of `size` bytes."""

    method: Annotated[bytes, checks.word]
    path: Annotated[bytes, Check(checks.word, 64 << 10)]
    headers: Annotated[Sequence[tuple[bytes, bytes]], fields.headers]
    size: Offset
    timeout: Annotated[float, checks.seconds, NIL_IS_ABSENT] = math.inf
    max_bytes: Annotated[int, Check(checks.integer, 0, 1 << 60)]


# Files. A limit of 0 on a listing or a tree means that there is none.


class OnFile(OnSandbox):
    """A request about a path in a sandbox, which is made with the rights of `user`."""

    path: Annotated[bytes, checks.word]
    user: User = None


class ReadFile(OnFile):
    """Read a file that has at most `max_bytes`."""

    max_bytes: Limit = fields.DEFAULT_READ_BYTES


class WriteFile(StreamedInput, OnFile):
    """Replace a file's content with the input."""

    mode: Annotated[int | None, Check(checks.integer, 0, 0o7777), NIL_IS_ABSENT] = None


class Stat(OnFile):
    """Describe a file."""

    follow_symlinks: Flag = False


class ListDir(OnFile):
    """Describe each entry of a directory."""

    max_entries: Limit = 0


class Remove(OnFile):
    """Remove a file or an empty directory, or with `recursive` a whole tree."""

    recursive: Flag = False


class Download(OnFile):
    """Read a file or a tree."""

    follow_symlinks: Flag = False
    max_bytes: Limit = 0
    max_entries: Limit = 0


class Upload(StreamedInput, OnFile):
    """Unpack the tree that is the input. `with_owners` gives its entries their uids and gids."""

    with_owners: Flag = False


# Copies of a sandbox


class Fork(OnSandbox):
    """Make `count` copies of a sandbox's disk and, with `processes`, of a VM's memory."""

    count: Annotated[int, Check(checks.integer, 1, fields.MAX_FORKS)]
    processes: Flag = False
    timeout: Timeout = None
    labels: Annotated[Mapping[str, str], checks.labels, NIL_IS_ABSENT] = EMPTY


class PackDiff(OnSandbox):
    """Store a sandbox's disk as the image `name`. `keep` matches what is not build residue.

    All changes are ignored that are in `without`, or outside `only`. Those are real paths. With
    `without`, the sandbox's added layers are left out too. The rest change the image's settings.
    """

    name: Text
    exclude: Patterns = ()
    keep: Patterns = ()
    without: Annotated[Sequence[bytes], Check(fields.paths, 1024), NIL_IS_ABSENT] = ()
    only: Annotated[Sequence[bytes], Check(fields.paths, 1024), NIL_IS_ABSENT] = ()
    env: Annotated[Mapping[str, str], checks.environment, NIL_IS_ABSENT] = EMPTY
    workdir: OptionalText = None
    user: User = None
    entrypoint: Unchecked = None
    command: Unchecked = None


class Save(OnSandbox):
    """Store a VM with its memory under `name`."""

    name: Text


class Verify(OnSandbox):
    """Make a grader that has a sandbox's changes under `paths`.

    `script` is only for the log. `reserved` are the paths that the client will write or read.
    """

    script: Unchecked = None
    paths: Annotated[Sequence[bytes], Check(fields.paths, 256)]
    layers: LayerNames = ()
    exclude: Patterns = ()
    reserved: Annotated[
        Sequence[bytes], Check(fields.paths, 8192, label="files and fetch_files"), EMPTY_IS_ABSENT
    ] = ()
    reveal: Unchecked = None
    network_rules: Unchecked = None
    qos: Annotated[str | None, Check(checks.choice, QOS_CLASSES)] = None
    keep_hooks: Annotated[Sequence[str] | None, fields.patterns] = None
    starting_hooks: Annotated[Mapping[bytes, bytes], fields.starting_hooks] = MappingProxyType({})
    awaits_report: Flag = False


class RecordVerdict(OnSandbox):
    """Give the verdict, as a Result's fields, of a grader that was made with `awaits_report`."""

    exit_code: Annotated[int, Check(checks.integer, 0, 255)]
    outcome: Annotated[str, Check(checks.choice, get_args(Outcome))]
    stdout_bytes: Annotated[bytes, checks.data]
    stderr_bytes: Annotated[bytes, checks.data]
    truncated: Flag
    duration_s: Duration
    cpu_time_s: Duration
    stalled_s: Duration
    oom_kills: Annotated[int, Check(checks.integer, 0, 1 << 32)]


# A VM's console, keyboard and pointer


class WriteConsole(OnSandbox):
    """Type bytes into a VM's serial console."""

    data: Annotated[bytes, fields.console_input]


class Keyboard(OnSandbox):
    """Type `text` on a VM's keyboard, and then press `keys` together."""

    text: Annotated[str, Check(checks.text, fields.MAX_TYPED_BYTES)] = ""
    keys: Annotated[Sequence[str], fields.keys] = ()


class Pointer(OnSandbox):
    """Move a VM's pointer to a place, as fractions of the screen, and then act."""

    x: Annotated[float, Check(checks.number, 0, 1)]
    y: Annotated[float, Check(checks.number, 0, 1)]
    button: Annotated[str, Check(checks.choice, POINTER_BUTTONS)]
    action: Annotated[str, Check(checks.choice, POINTER_ACTIONS)]


# Function calls


class FunctionCall(Request):
    """Run a program once for each of its inputs.

    The request's input has `size` bytes, and is msgpack of the code, the files and the inputs.
    """

    args: Nested
    size: Annotated[
        int,
        Check(
            checks.integer,
            0,
            fields.MAX_FUNCTION_CALL_BYTES,
            label="the size of code, files and inputs",
        ),
    ]
    input: Annotated[bytes, checks.data]
    more_input: Flag = False
    return_errors: Flag = False


# Rollouts


class StartRollout(Request):
    """Start a worker, and the sandbox that it is to work in."""

    args: Nested
    timeout: Timeout = None


class ListRollouts(Request):
    """List the rollouts that have not been collected."""

    job: OptionalText = None


class OnRollout(Request):
    """A request about one rollout, which is named by its id or a unique prefix of that."""

    rollout: Text


class WaitRollout(OnRollout):
    """Wait for a rollout to end."""

    timeout: Annotated[float, Check(checks.number, 0, math.inf), NIL_IS_ABSENT] = math.inf


class NextModelCall(WaitRollout):
    """Wait for an unanswered model call whose number is at least `first`."""

    first: Offset = 0


class AnswerModelCall(OnRollout):
    """Answer a model call. The input is the body, of `size` bytes, and then the attachment."""

    number: Offset
    status: Annotated[int, Check(checks.integer, 200, 599)]
    content_type: Annotated[str, fields.content_type]
    size: Annotated[
        int, Check(checks.integer, 0, fields.MAX_MODEL_BODY_BYTES, label="the answer's size")
    ]
    input: Annotated[bytes, checks.data]
    more_input: Flag = False


# Images and layers


class OnImage(Request):
    """A request about the image or the layer that has this name."""

    name: Text


class OnStack(OnImage):
    """A request about an image with further layers over it."""

    layers: LayerNames = ()


class InspectImage(OnStack):
    """Describe an image. `with_layers` asks what the node has of each layer, which takes longer."""

    with_layers: Flag = True


class PullImage(OnImage):
    """Import an image from a registry."""

    reference: Text


class StoredArchives(Request):
    """Count the lowest archives of an image that the store has, and that need not be sent."""

    config: Annotated[bytes, checks.data]


class UploadImage(OnImage):
    """Import an image whose archives, of these `sizes`, follow on stream 0.

    The `skipped` lowest ones are not among them.
    """

    source: Text
    config: Annotated[bytes | None, checks.data, NIL_IS_ABSENT] = None
    sizes: Annotated[list[int], fields.layer_sizes]
    skipped: Annotated[int, Check(checks.integer, 0, fields.MAX_IMAGE_LAYERS)] = 0


class UploadLayer(OnImage):
    """Store the archive that follows on stream 0 as a layer that has its files at `at`."""

    source: Text
    at: Annotated[str, fields.mount_point] = "/"
    owner: Annotated[tuple[int, int] | None, fields.owner, NIL_IS_ABSENT] = None
    mtime: Annotated[int | None, Check(checks.integer, 0, fields.LATEST_MTIME_S), NIL_IS_ABSENT] = (
        None
    )


class ExtendImage(OnImage):
    """Store the files of the image `base`, with the archive on stream 0 applied if there is one.

    `config` is JSON, and replaces the base's settings. `gc` keeps the cached `steps` for as long as
    the new image has a name.
    """

    source: Text
    base: OptionalText = None
    config: Annotated[bytes | None, checks.data, NIL_IS_ABSENT] = None
    has_archive: Flag = False
    steps: Annotated[Sequence[str], fields.step_keys] = ()

    def check_together(self) -> None:
        if not self.base and not self.has_archive:
            raise InvalidArgument("an image needs a base or an archive")


class LocateInImage(OnImage):
    """Say where a path leads in an image."""

    path: Annotated[bytes, checks.word]


class ReadImage(OnImage):
    """Read what a pattern matches in an image, as a tar archive."""

    pattern: Annotated[bytes, checks.word]


class ListImages(Request):
    """List either the images or the layers in the store, by name, from the name after `after`."""

    kind: Annotated[str, Check(checks.choice, ("image", "layer"))] = "image"
    pattern: Annotated[Text, NIL_IS_ABSENT] = "*"
    after: OptionalText = None
    limit: Annotated[int | None, Check(checks.integer, 1, fields.MAX_OFFSET), NIL_IS_ABSENT] = None


class CollectGarbage(Request):
    """Remove from the store what nothing needs. `dry_run` only counts it."""

    dry_run: Flag = False
