"""How helper processes give up root's privileges. Call these before starting any thread."""

import os

from dsec.dsecd import _native

_PR_SET_NO_NEW_PRIVS = 38


def _forbid_new_privileges() -> None:
    _native.lib.control_process(_PR_SET_NO_NEW_PRIVS, 1, 0, 0)


def become_user(user: int) -> None:
    """Take `user` as the user and group id for good. That drops every capability."""
    _forbid_new_privileges()
    os.setgroups([])
    os.setgid(user)
    os.setuid(user)


def keep_only_capabilities(*names: str) -> None:
    """Stay root, but drop every other capability for good. This needs the `node` extra."""
    import prctl  # late: a node without lazy loading need not have it

    _forbid_new_privileges()
    for capabilities in (prctl.capbset, prctl.cap_effective, prctl.cap_permitted):
        capabilities.limit(*names)
