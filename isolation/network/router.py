"""The router: the node's own network namespace, where all its sandboxes' links end.

It has no link to the host, so the host's routes, firewall and settings stay as they are.
"""

import contextlib
import errno
import os
import socket
from pathlib import Path
from typing import Self

from dsec.isolation.network import addresses, links, namespaces
from dsec.isolation.network.firewall import Firewall, low_descriptors_lock

_SETTINGS = {
    "ipv4/ip_forward": 1,
    "ipv4/conf/all/rp_filter": 0,  # the firewall does this, for both families
    "ipv4/conf/default/rp_filter": 0,
    "ipv4/icmp_ratemask": 0,
    "ipv4/tcp_max_syn_backlog": 4096,
}
_SETTINGS_6 = {
    "ipv6/conf/all/disable_ipv6": 0,
    "ipv6/conf/all/forwarding": 1,
    "ipv6/conf/default/addr_gen_mode": 1,
    "ipv6/icmp/ratelimit": 0,
}
# Each of a guest's router solicitations would take an entry in the host's table of neighbours.
_ONLY_FORWARDING = f"""
table inet dsec
delete table inet dsec
table inet dsec {{
    chain from_guest {{ type filter hook input priority filter; iifname "{addresses.TAP}" drop; }}
}}
"""
_REMOVAL = links.removal_of_inner_end()


def _netlink() -> socket.socket:
    return socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE)


def _route_here() -> None:
    """Turn on forwarding in the current network namespace."""
    for name, value in (_SETTINGS | (_SETTINGS_6 if links.HAS_IPV6 else {})).items():
        Path("/proc/sys/net", name).write_text(str(value))


class Router:
    """Owns the router's namespace and firewall. The supervisor has one. Its methods block.

    `earlier_fd` is the namespace of an earlier daemon's router, to take over.
    """

    def __init__(self, earlier_fd: int | None) -> None:
        self.fd = namespaces.new() if earlier_fd is None else earlier_fd
        try:
            with namespaces.inside(self.fd), _netlink() as channel:
                _route_here()
                links.send(channel, links.for_router(), (errno.EEXIST,))
                self.firewall = Firewall()
        except BaseException:
            os.close(self.fd)
            raise

    def close(self) -> None:
        self.firewall.close()
        os.close(self.fd)


class RouterPort:
    """A connection to a router's namespace, through which one thread links sandboxes to it.

    It is a context manager. Its methods block.
    """

    def __init__(self, router_fd: int) -> None:
        with namespaces.inside(router_fd):
            self._channel = _netlink()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._channel.close()

    def link(self, slot: int, rule_class: int, namespace_fd: int, *, has_tap: bool) -> None:
        """Link a sandbox's namespace to a slot that has no link.

        `rule_class` selects the firewall chain that sandboxes with equal rules share.
        """
        with namespaces.inside(namespace_fd), _netlink() as inner:
            links.send(inner, _REMOVAL, (errno.ENODEV,))  # a router that was lost may linger
            links.send(self._channel, [links.outer_end(slot, rule_class, namespace_fd)])
            if has_tap:
                _route_here()
                with low_descriptors_lock, contextlib.closing(Firewall()) as firewall:
                    firewall.run(_ONLY_FORWARDING)
                requests = links.inner_end_before_a_tap(slot, socket.if_nametoindex(addresses.TAP))
            else:
                requests = [links.inner_end(slot)]
            links.send(inner, requests, (errno.EEXIST,))

    def has_link(self, slot: int) -> bool:
        """Return whether a slot has a link. A link goes only with its sandbox's namespace."""
        try:
            links.send(self._channel, [links.no_change(slot)])
        except OSError as error:
            return error.errno != errno.ENODEV
        return True

    def set_class(self, slot: int, rule_class: int) -> None:
        links.send(self._channel, [links.class_change(slot, rule_class)])
