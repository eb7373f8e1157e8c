"""Sends function calls with their inputs, and gathers the results."""

import contextlib
import dataclasses
from collections.abc import AsyncIterator, Sequence
from typing import Any, cast

from libdsec import wire
from libdsec._inputs import to_bytes, to_content, to_files
from libdsec._requester import Requester, attach_input
from libdsec._transport import Transport
from libdsec.args import DSecFnCallArgs
from libdsec.errors import DSecError, InvalidArgument, error_from_wire
from libdsec.protocol import operations
from libdsec.results import FnCallResult, Result, from_wire

_DEFAULTS = {each.name: each.default for each in dataclasses.fields(DSecFnCallArgs)}
_PIECE_BYTES = 8 << 10
_MAX_PIECES = 1 << 16
_MAX_IN_FLIGHT = 1024
_CONTENT = ("code", "stdin", "files")


def _result(fields: dict[str, Any]) -> FnCallResult | DSecError:
    if "error" in fields:
        return cast(DSecError, error_from_wire(fields["error"]))
    if compiled := fields.get("compile_result"):
        fields["compile_result"] = from_wire(Result, compiled)
    return from_wire(FnCallResult, fields)


@contextlib.asynccontextmanager
async def _capacity_for(requester: Requester, size: int) -> AsyncIterator[None]:
    """Wait until `size` more bytes may be in flight. A node holds only so much for one client."""
    pieces = range(size // _PIECE_BYTES)
    while (
        pieces
        and requester.transport.content_sent
        and len(requester.transport.content_sent) + len(pieces) > _MAX_PIECES
    ):
        await requester.transport.sleep(0.25)
    requester.transport.content_sent.extend(pieces)
    try:
        yield
    finally:
        for _ in pieces:
            requester.transport.content_sent.pop()


async def run(
    requester: Requester,
    args: DSecFnCallArgs,
    inputs: Sequence[object] | None,
    *,
    return_errors: bool = False,
) -> list[Any]:
    """Give a FnCallResult for each input, or with `return_errors` perhaps a DSecError."""
    if not isinstance(args, DSecFnCallArgs):
        raise InvalidArgument(f"expected DSecFnCallArgs, not {type(args).__name__}")
    if inputs is not None and args.stdin is not None:
        raise InvalidArgument("a batch takes its inputs in place of stdin")
    files = to_files(args.files)
    given = [args.stdin] if inputs is None else inputs
    content = (
        to_bytes("code", args.code),
        [(to_bytes("a path in files", path), to_content("a file", files[path])) for path in files],
        [b"" if each is None else to_content("stdin", each) for each in given],
    )
    body = wire.encode_row(content)
    settings = {
        name: value
        for name, value in vars(args).items()
        if value is not None and value is not _DEFAULTS[name] and name not in _CONTENT
    }
    request = {"args": settings, "size": len(body)}
    if return_errors:
        request["return_errors"] = True
    last = None
    earlier = b""
    try:
        async with _capacity_for(requester, len(body)):
            while last is None:
                arguments = dict(request)
                source = attach_input(arguments, body)
                last, earlier = await requester.collect(operations.FNCALL, arguments, source=source)
    except DSecError as error:
        if return_errors and error.retryable:  # For one, the image could not be loaded.
            return [error for _ in given]
        raise
    rows = wire.decode_rows(earlier) if earlier else []
    return [_result(fields) for _, fields in sorted(rows + last, key=lambda row: row[0])]


async def run_many(
    transport: Transport, all_args: Sequence[DSecFnCallArgs], *, return_errors: bool
) -> list[Any]:
    """Give a FnCallResult for each program, or with `return_errors` perhaps a DSecError.

    Each program is a request of its own. So they spread over shards and nodes, and a restart of a
    node repeats only those that were running.
    """
    import anyio  # The blocking client has no other use for this slow import.

    results: list[Any] = [None] * len(all_args)
    waiting = iter(enumerate(all_args))
    failures: list[DSecError] = []

    async def work_through(requester: Requester, everything: anyio.CancelScope) -> None:
        for number, args in waiting:
            try:
                [results[number]] = await run(requester, args, None)
            except DSecError as error:
                if not (return_errors and error.retryable):
                    error.add_note(f"It was for item {number} of list_of_args.")
                    failures.append(error)
                    everything.cancel()
                    return
                results[number] = error

    async def run_all(shared: Transport) -> None:
        async with anyio.create_task_group() as tasks:
            for _ in range(min(len(all_args), _MAX_IN_FLIGHT)):
                tasks.start_soon(work_through, Requester(shared), tasks.cancel_scope)

    await transport.in_event_loop(run_all)
    if failures:
        raise failures[0]
    return results
