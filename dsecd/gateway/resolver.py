"""Answers a sandbox's DNS queries. A name that is not allowed is never asked of anyone."""

import re
import time
from collections.abc import Sequence

import dns.exception
import dns.message
import dns.rcode
import dns.rdatatype
import dns.rdtypes.ANY.OPT
import dns.rdtypes.IN.A
import dns.rdtypes.IN.AAAA
import dns.rrset

from dsec.dsecd.gateway.sandboxes import SandboxState
from dsec.isolation.network import addresses
from dsec.isolation.network.addresses import Address
from dsec.isolation.network.rules import NAME

_MAX_ADDRESSES = 6
_MAX_QUERY_BYTES = 600
_NOT_A_QUERY = 0xF8  # the response bit, and the opcode
_VERSIONS = {dns.rdatatype.A: 4, dns.rdatatype.AAAA: 6}
_SERVICE_LABELS = re.compile(r"\A(_[^.]*\.)+")
_SEARCH_WITHIN_S = 2
_MAX_EMPTY_ANSWERS = 64


def _is_allowed(sandbox: SandboxState, name: str) -> bool:
    if name in sandbox.peers or sandbox.service_of(name):
        return True
    rules = sandbox.rules_on(name)
    decisive = next((each.allows for each in rules if each.allows or not each.has_port), None)
    is_open = sandbox.rules.opens_everywhere if decisive is None else decisive
    return is_open and NAME.fullmatch(name) is not None


def _is_ordinary(sandbox: SandboxState, name: str, kind: int) -> bool:
    """Say whether a query for a denied name is a side effect of using an allowed one.

    It is refused all the same, but it is no sign of what the agent wanted.
    """
    meant = {name}
    if kind not in _VERSIONS:  # such as apt's SRV query for _http._tcp.NAME
        meant.add(_SERVICE_LABELS.sub("", name))
    if domain := sandbox.hostname.partition(".")[2]:  # the C library's default search domain
        meant |= {each.removesuffix(f".{domain}") for each in meant}
    own_names = ("localhost", sandbox.hostname, sandbox.hostname.partition(".")[0])
    if any(each in own_names or _is_allowed(sandbox, each) for each in meant):
        return True
    # After an empty answer, a client asks again with each of its search domains.
    recently = time.monotonic() - _SEARCH_WITHIN_S
    return any(
        name.startswith(f"{earlier}.") and kind == earlier_kind and at >= recently
        for (earlier, earlier_kind), at in sandbox.empty_answers.items()
    )


def _remember_empty_answer(sandbox: SandboxState, name: str, kind: int) -> None:
    answers = sandbox.empty_answers
    answers.pop((name, kind), None)
    answers[name, kind] = time.monotonic()
    if len(answers) > _MAX_EMPTY_ANSWERS:
        del answers[next(iter(answers))]


async def _look_up(sandbox: SandboxState, name: str) -> Sequence[Address]:
    """Return the addresses to give the sandbox for an allowed name."""
    if slot := sandbox.peers.get(name):
        return addresses.of_slot(slot)[:1]  # many servers listen on IPv4 alone
    if sandbox.service_of(name):
        return [sandbox.address_for(name)]
    rules = sandbox.rules_on(name)
    allowing = next((each for each in rules if each.allows), None)
    if sandbox.proxies.for_name(name, 443, allowing, sandbox.rules):
        return [sandbox.address_for(name)]  # The host may be unable to look it up.
    found = await sandbox.resolve(name)
    if rules and found:
        return [sandbox.address_for(name)]
    # The gateway accepts any connection, so a program would not find out which ones lead nowhere.
    return [each for each in found if sandbox.has_way_to(each)]


async def answer(sandbox: SandboxState, packet: bytes) -> bytes | None:
    """Return the response to a DNS packet, or None if the packet is not a valid query."""
    if int.from_bytes(packet[2:3]) & _NOT_A_QUERY:
        return None
    try:
        query = dns.message.from_wire(packet[:_MAX_QUERY_BYTES], question_only=True)
        response = dns.message.make_response(query, recursion_available=True)
        [question] = query.question
    except (dns.exception.DNSException, ValueError):
        return None
    name = question.name.to_text(omit_final_dot=True).lower()
    kind = question.rdtype
    found: Sequence[Address] = []
    response.set_rcode(dns.rcode.NXDOMAIN)
    if kind == dns.rdatatype.PTR:
        return response.to_wire()
    if _is_allowed(sandbox, name):
        try:
            if found := await _look_up(sandbox, name):
                response.set_rcode(dns.rcode.NOERROR)
        except OSError:
            response.set_rcode(dns.rcode.SERVFAIL)
    elif not _is_ordinary(sandbox, name, kind):
        sandbox.events.note("denied_name", name)
        return response.to_wire()
    if texts := [str(each) for each in found if each.version == _VERSIONS.get(kind)]:
        records = dns.rrset.from_text_list(question.name, 0, "IN", kind, texts[:_MAX_ADDRESSES])
        response.answer.append(records)
    else:
        _remember_empty_answer(sandbox, name, kind)
    return response.to_wire(want_shuffle=False)
