"""Answers a sandbox's DNS queries. A name that is not allowed is never asked of anyone."""

from collections.abc import Sequence

import dns.exception
import dns.message
import dns.rcode
import dns.rdatatype
import dns.rdtypes.ANY.OPT
import dns.rdtypes.IN.A
import dns.rdtypes.IN.AAAA
import dns.rrset

from dsec.dsecd.gateway.tenants import Denied, Tenant
from dsec.isolation.network import addresses
from dsec.isolation.network.addresses import Address
from dsec.isolation.network.rules import NAME

_MOST_ADDRESSES, _MOST_QUERY_BYTES = 6, 600
_NOT_A_QUERY = 0xF8  # the response bit, and the opcode
_VERSIONS = {dns.rdatatype.A: 4, dns.rdatatype.AAAA: 6}


async def _look_up(tenant: Tenant, name: str) -> Sequence[Address]:
    if slot := tenant.peers.get(name):
        return addresses.of_slot(slot)[:1]  # many servers listen on IPv4 alone
    if tenant.service_of(name):
        return [tenant.address_for(name)]
    rules = tenant.rules_on(name)
    decisive = next((each.allows for each in rules if each.allows or not each.has_port), None)
    if not NAME.fullmatch(name) or not (
        tenant.rules.opens_everywhere if decisive is None else decisive
    ):
        raise Denied(name)
    async with tenant.lookups:
        found = await tenant.host.resolve(name)
    if rules and found:
        return [tenant.address_for(name)]
    # The gateway accepts any connection, so a program would not find out which ones lead nowhere.
    return [each for each in found if tenant.host.has_route(each)]


async def answer(tenant: Tenant, packet: bytes) -> bytes | None:
    if int.from_bytes(packet[2:3]) & _NOT_A_QUERY:
        return None
    try:
        query = dns.message.from_wire(packet[:_MOST_QUERY_BYTES], question_only=True)
        [question], response = query.question, dns.message.make_response(query, True)
    except (dns.exception.DNSException, ValueError):
        return None
    name, kind = question.name.to_text(omit_final_dot=True).lower(), question.rdtype
    try:
        found = [] if kind == dns.rdatatype.PTR else await _look_up(tenant, name)
        response.set_rcode(dns.rcode.NOERROR if found else dns.rcode.NXDOMAIN)
        if texts := [str(each) for each in found if each.version == _VERSIONS.get(kind)]:
            records = dns.rrset.from_text_list(
                question.name, 0, "IN", kind, texts[:_MOST_ADDRESSES]
            )
            response.answer.append(records)
    except Denied:
        tenant.events.note("denied_name", name)
        response.set_rcode(dns.rcode.NXDOMAIN)
    except OSError:
        response.set_rcode(dns.rcode.SERVFAIL)
    return response.to_wire(want_shuffle=False)
