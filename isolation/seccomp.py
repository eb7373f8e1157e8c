"""Compiles the system call filters, once, with the host's libseccomp."""

import errno
import functools
import os
import platform
import struct
from collections.abc import Iterable
from typing import Any, NamedTuple

from dsec.dsecd._native import ffi, lib
from dsec.isolation import executor_filter, i386_filter, main_filter, syscalls, watch_filter
from dsec.isolation.filter_rules import (
    ALLOW,
    ERRNO,
    KILL_PROCESS,
    Rule,
)
from libdsec.errors import Unsupported

KEY_SIZE = 8

_NATIVE, _I386 = 0, 0x40000003
_UNKNOWN_CALL = -1
_SIZE = struct.Struct("Q")
_ATTRIBUTE_BAD_ARCH, _ATTRIBUTE_OPTIMIZE, _BINARY_TREE = 2, 8, 2
_FUNCTIONS = {
    "init": "void *(*)(uint32_t)",
    "release": "void (*)(void *)",
    "attr_set": "int (*)(void *, int, uint32_t)",
    "syscall_resolve_name": "int (*)(const char *)",
    "rule_add_array": "int (*)(void *, uint32_t, int, unsigned, const scmp_arg_cmp *)",
    "arch_add": "int (*)(void *, uint32_t)",
    "arch_remove": "int (*)(void *, uint32_t)",
    "merge": "int (*)(void *, void *)",
    "export_bpf": "int (*)(void *, int)",
}


class Variant(NamedTuple):
    """Which kind of sandbox a filter is for."""

    is_executor: bool = False
    has_gpu: bool = False
    runs_qemu: bool = False


@functools.cache
def _load() -> dict[str, Any]:
    library = lib.dlopen(b"libseccomp.so.2", os.RTLD_NOW)
    if not library:
        raise Unsupported("libseccomp.so.2 is missing: install `libseccomp2` or `libseccomp`")
    return {
        name: ffi.cast(signature, lib.dlsym(library, f"seccomp_{name}".encode()))
        for name, signature in _FUNCTIONS.items()
    }


@functools.cache
def _names() -> dict[int, str]:
    names = (*syscalls.DANGEROUS, *syscalls.KEYED, "clone", "ptrace")
    return {_load()["syscall_resolve_name"](name.encode()): name for name in names}


def name_of(call: int) -> str:
    """Return the name of a system call that aether has refused."""
    request = syscalls.DANGEROUS_IOCTLS.get(call >> 16)
    return f"ioctl {request}" if request else _names().get(call, f"system call {call}")


def compile_filter(key: bytes, variant: Variant) -> int:
    """Return a descriptor of the filters that a launcher loads, for all its sandboxes.

    The kernel takes the strictest answer of them all. The first kills a call of any architecture
    but the host's and i386. Each of those two then has a filter of its own, which lets the other
    pass, since libseccomp takes ten times as long to make one filter for both.
    """
    secret = int.from_bytes(key, "little")
    rules = main_filter.rules(secret, has_gpu=variant.has_gpu, runs_qemu=variant.runs_qemu)
    if variant.is_executor:
        rules = executor_filter.adapt(rules)
    native = list(rules)
    unknown = ERRNO | errno.ENOSYS
    filters = [_for_both(main_filter.chown_rules(), main_filter.chown_rules())]
    if _runs_i386():
        i386 = i386_filter.main_rules(native)
        filters.append(_new_filter(_I386, i386, default=unknown, for_others=ALLOW))
    filters.append(_new_filter(_NATIVE, native, default=unknown, for_others=ALLOW))
    return _export(key, filters)


def compile_watch(key: bytes) -> int:
    """Return a descriptor of the watch filter, which hands some of a sandbox's calls to aether."""
    native = watch_filter.rules(int.from_bytes(key, "little"))
    return _export(key, [_for_both(native, i386_filter.watch_rules())])


def _runs_i386() -> bool:
    return platform.machine() == "x86_64"


def _check(status: int, what: str) -> None:
    if status < 0:
        raise Unsupported(f"libseccomp refused {what}: {os.strerror(-status)}")


def _new_filter(architecture: int, rules: Iterable[Rule], *, default: int, for_others: int) -> Any:
    """Build a filter for one architecture.

    `default` is the action for a call that no rule matches, and `for_others` that for a call of
    another architecture.
    """
    seccomp = _load()
    context = ffi.gc(seccomp["init"](default), seccomp["release"])
    _check(seccomp["attr_set"](context, _ATTRIBUTE_BAD_ARCH, for_others), "the ABI rule")
    seccomp["attr_set"](context, _ATTRIBUTE_OPTIMIZE, _BINARY_TREE)  # only a matter of speed
    if architecture != _NATIVE:
        _check(seccomp["arch_add"](context, architecture), "a second architecture")
        _check(seccomp["arch_remove"](context, _NATIVE), "to leave out the host's architecture")
    for name, action, conditions in rules:
        # libseccomp numbers the calls that the host's architecture lacks below zero.
        number = seccomp["syscall_resolve_name"](name.encode())
        if number == _UNKNOWN_CALL or (architecture == _NATIVE and number < 0):
            continue
        array = ffi.new("scmp_arg_cmp[]", conditions)
        _check(seccomp["rule_add_array"](context, action, number, len(conditions), array), name)
    return context


def _for_both(native: Iterable[Rule], i386: Iterable[Rule]) -> Any:
    """Build a filter that allows what its rules do not match, and kills a call of any other ABI."""
    context = _new_filter(_NATIVE, native, default=ALLOW, for_others=KILL_PROCESS)
    if _runs_i386():
        second = _new_filter(_I386, i386, default=ALLOW, for_others=KILL_PROCESS)
        _check(_load()["merge"](context, second), "to join the filters of two architectures")
        ffi.gc(second, None)  # the merge has freed it
    return context


def _export(key: bytes, filters: list[Any]) -> int:
    """Return a file in memory that holds the key, and then each BPF program after its size."""
    fd = os.memfd_create("seccomp")
    os.write(fd, key)
    for context in filters:
        start = os.lseek(fd, _SIZE.size, os.SEEK_CUR)
        _check(_load()["export_bpf"](context, fd), "to export the filter")
        os.pwrite(fd, _SIZE.pack(os.fstat(fd).st_size - start), start - _SIZE.size)
    return fd
