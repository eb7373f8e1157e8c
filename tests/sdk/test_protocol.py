"""The table of operations, the decoder of requests, and what has to agree with them."""

import re
import types
import typing
from pathlib import Path

import pytest

import dsec.dsecd.api  # noqa: F401 (It registers the handlers.)
from dsec.dsecd.handling.registry import HANDLERS
from dsec.isolation.cgroups import CLASSES
from dsec.isolation.vm import console
from dsec.lazyfs import build, stacks
from dsec.lazyfs.building import entries
from libdsec import InvalidArgument, Unsupported
from libdsec.projects import PERMISSIONS
from libdsec.protocol import fields, requests
from libdsec.protocol.decoding import decode, decoder_of
from libdsec.protocol.entry import Destination, Repeat
from libdsec.protocol.operations import NODE_OPERATIONS, OPERATIONS

RUN = {"id": "a", "argv": [b"true"]}


def test_a_node_has_a_handler_for_each_of_its_operations():
    assert HANDLERS.keys() == NODE_OPERATIONS.keys()


@pytest.mark.parametrize("operation", OPERATIONS.values(), ids=OPERATIONS)
def test_an_entry_does_not_contradict_itself(operation):
    assert operation.permission in (None, *PERMISSIONS)
    assert ("id" in operation.arguments) == (operation.route is Destination.SANDBOX)
    assert ("rollout" in operation.arguments) == (operation.route is Destination.ROLLOUT)
    assert "run" not in operation.arguments  # That names a call's replay session.
    if operation.logged or operation.judged:
        assert operation.route is Destination.SANDBOX
    if operation.restartable:
        assert operation.repeat is Repeat.READ_ONLY
    if operation.timed_by_node:
        assert "timeout" in operation.arguments
    if operation.creates_sandboxes:
        assert operation.undoable


def test_a_worker_stores_nothing_and_reaches_nothing_but_sandboxes():
    allowed = [each for each in OPERATIONS.values() if each.worker_allowed]
    assert {each.permission for each in allowed} == {None, "run"}
    elsewhere = {each.name for each in allowed if each.route is not Destination.SANDBOX}
    assert elsewhere == {"node_info", "list", "create"}


def test_the_protocols_limits_are_those_of_the_node():
    assert fields.MAX_ADDED_LAYERS == stacks.MAX_STACK_LAYERS - 1
    assert fields.MAX_IMAGE_LAYERS == build.MAX_IMPORTED_LAYERS
    assert (fields.MAX_OWNER_ID, fields.LATEST_MTIME_S) == (entries.MAX_ID, entries.LATEST_S)
    assert requests.QOS_CLASSES == CLASSES
    assert requests.POINTER_BUTTONS == console.BUTTONS
    assert tuple(console.ACTIONS) == requests.POINTER_ACTIONS


def test_absent_arguments_have_their_defaults_and_given_ones_their_checked_form():
    request = decode(requests.Run, RUN | {"env": {b"A": b"1"}, "max_output_bytes": 5.0})
    assert (request.cwd, request.timeout, request.input) == (b".", None, None)
    assert request.env == {"A": "1"} and type(request.max_output_bytes) is int


def test_none_and_empty_mean_absent_only_where_a_field_says_so():
    read = decode(requests.ReadFile, {"id": "a", "path": b"/", "max_bytes": None})
    assert read.max_bytes == fields.DEFAULT_READ_BYTES
    assert decode(requests.ListSandboxes, {"labels": []}).labels == {}
    with pytest.raises(InvalidArgument, match="timeout must be a number of seconds above 0"):
        decode(requests.Run, RUN | {"timeout": None})


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ({"argv": [b"true"]}, InvalidArgument, "id must be text"),
        ({"id": "a"}, InvalidArgument, "argv must be a list of at most 65536 items, not None"),
        ({"id": "a", "script": "ls"}, InvalidArgument, "command must be bytes, not 'ls'"),
        (RUN | {"newer": 1}, Unsupported, r"does not know \['newer'\]"),
        (RUN | {"check_together": 1}, Unsupported, "does not know"),
    ],
)
def test_a_bad_request_is_refused_by_name(given, error, message):
    with pytest.raises(error, match=message):
        decode(requests.Run, given)


def reply_name(kind):
    if isinstance(kind, types.UnionType):
        return " or ".join(map(reply_name, typing.get_args(kind)))
    if typing.get_origin(kind) is list:
        [item] = typing.get_args(kind)
        return "list" if item is typing.Any else f"list of {reply_name(item)}"
    if typing.is_typeddict(kind):
        return "{" + ", ".join(f"`{name}`" for name in kind.__annotations__) + "}"
    return {types.NoneType: "nil", str: "text", int: "count"}.get(kind, f"`{kind.__name__}`")


def row_of(operation):
    cells = [
        f"`{operation.name}`",
        ", ".join(f"`{name}`" for name in decoder_of(operation.request).names),
        reply_name(operation.reply),
        f"`{operation.permission}`" if operation.permission else "any",
        "yes" if operation.worker_allowed else "no",
    ]
    return "| " + " | ".join(cells) + " |"


def test_the_manual_has_a_row_for_each_operation():
    """If this fails after a change to the table, put the rows that it shows into the manual."""
    manual = (Path(__file__).parents[2] / "docs/protocol.md").read_text()
    rows = re.findall(r"^\| `\w+` .* \| (?:yes|no) \|$", manual, re.MULTILINE)
    assert set(rows) == {row_of(each) for each in OPERATIONS.values()}
