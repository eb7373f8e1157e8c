"""The replies that have no public class in `libdsec.results`, and the wire form of all replies."""

import typing
from collections.abc import Callable
from types import UnionType
from typing import Any, TypedDict

from libdsec.results import ImageDetails, ImageInfo, LayerInfo, from_wire


class Spawned(TypedDict):
    """The process that `spawn` has started."""

    id: str
    pid: int


class Chunk(TypedDict):
    """Output from `read`. An offset later than was asked for marks a gap, and no data the end."""

    offset: int
    data: bytes


class BothOutputs(TypedDict):
    """Output from `read_both`, with the size of each stream so far and whether that is final."""

    pieces: list[tuple[int, int, int, bytes]]
    """Each has its stream, its time in ns since the epoch, its offset and its bytes."""
    totals: tuple[int, int]
    has_ended: bool


class InitStatus(TypedDict):
    """A container's `SandboxInfo`, its init processes, and any `Result` of the last one."""

    info: dict[str, Any]
    runs: list[tuple[str, float]]
    """The id and the starting time of each init process that is still known, oldest first."""
    result: dict[str, Any] | None
    note: str | None


class HttpHead(TypedDict):
    """The status and the headers of an HTTP response."""

    status: int
    headers: list[tuple[bytes, bytes]]


class Grader(TypedDict, total=False):
    """Either the `id` of a new grader, or the `refusal` that says why there is none."""

    id: str
    refusal: str
    hooks: dict[str, bool]
    """The test hooks that the agent has changed, each with whether it was left out."""
    restore: list[bool]
    """Whether the client has to write each of the request's `starting_hooks` into the grader."""


class TrajectoryPage(TypedDict):
    """The whole id of a log's sandbox, and where the next page of the log begins."""

    id: str
    offset: int
    has_more: bool


class RolloutState(TypedDict):
    """Whether a rollout has ended, and so will make no more model calls."""

    has_ended: bool


class Place(TypedDict):
    """Where a path leads in an image. Its links have been followed, and the root is empty."""

    path: bytes
    existing: bytes
    """The longest start of `path` that exists."""
    is_directory: bool


def to_wire(reply: object) -> object:
    """Return a reply with maps in place of its dataclasses, as it is sent, saved and logged."""
    if isinstance(reply, list):
        return [to_wire(each) for each in reply]
    if isinstance(reply, ImageDetails):
        return {"image": vars(reply.image), "layers": to_wire(reply.layers)}
    return vars(reply) if hasattr(reply, "__dataclass_fields__") else reply


def _image_details(body: Any) -> ImageDetails:
    layers = [from_wire(LayerInfo, each) for each in body["layers"]]
    return ImageDetails(from_wire(ImageInfo, body["image"]), layers)


def reader_of(kind: Any) -> Callable[[Any], Any]:
    """Return the function that rebuilds a reply of this type from its wire form."""
    if kind is ImageDetails:
        return _image_details
    if isinstance(kind, UnionType):
        read = reader_of(typing.get_args(kind)[0])
        return lambda body: None if body is None else read(body)
    if typing.get_origin(kind) is list:
        read_item = reader_of(typing.get_args(kind)[0])
        return lambda body: [read_item(each) for each in body]
    if hasattr(kind, "__dataclass_fields__"):
        return lambda body: from_wire(kind, body)
    return lambda body: body
