"""Compiles the system call filters, once, with the host's libseccomp."""

import errno
import functools
import os
import platform
from collections.abc import Iterable
from typing import Any, NamedTuple

from dsec.dsecd._native import ffi, lib
from dsec.isolation import i386_filter, lane_filter, main_filter, syscalls, watch_filter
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

    is_lane: bool = False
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
    """Of one that aether has refused."""
    request = syscalls.DANGEROUS_IOCTLS.get(call >> 16)
    return f"ioctl {request}" if request else _names().get(call, f"system call {call}")


def compile_filter(key: bytes, variant: Variant) -> int:
    """Returns a descriptor of a file that holds the key, and then the BPF program."""
    secret = int.from_bytes(key, "little")
    usual = main_filter.rules(secret, has_gpu=variant.has_gpu, runs_qemu=variant.runs_qemu)
    native = [*(lane_filter.adapt(usual) if variant.is_lane else usual)]
    return _compile(key, ERRNO | errno.ENOSYS, native, i386_filter.main_rules(native))


def compile_watch(key: bytes) -> int:
    """The small filter that each sandbox adds, so that its aether hears of some calls."""
    native = watch_filter.rules(int.from_bytes(key, "little"))
    return _compile(key, ALLOW, native, i386_filter.watch_rules())


def compile_chown(key: bytes) -> int:
    """The filter that has a chown to an impossible id do nothing."""
    return _compile(key, ALLOW, main_filter.chown_rules(), main_filter.chown_rules())


def _check(status: int, what: str) -> None:
    if status < 0:
        raise Unsupported(f"libseccomp refused {what}: {os.strerror(-status)}")


def _new_context(default: int) -> Any:
    seccomp = _load()
    context = ffi.gc(seccomp["init"](default), seccomp["release"])
    _check(seccomp["attr_set"](context, _ATTRIBUTE_BAD_ARCH, KILL_PROCESS), "the ABI rule")
    seccomp["attr_set"](context, _ATTRIBUTE_OPTIMIZE, _BINARY_TREE)  # only a matter of speed
    return context


def _add_rules(context: Any, rules: Iterable[Rule], *, is_native: bool) -> None:
    """libseccomp numbers the calls that the host's architecture lacks below zero."""
    seccomp = _load()
    for name, action, conditions in rules:
        number = seccomp["syscall_resolve_name"](name.encode())
        if number == _UNKNOWN_CALL or (is_native and number < 0):
            continue
        array = ffi.new("scmp_arg_cmp[]", conditions)
        _check(seccomp["rule_add_array"](context, action, number, len(conditions), array), name)


def _compile(key: bytes, default: int, native: Iterable[Rule], i386: Iterable[Rule]) -> int:
    seccomp = _load()
    context = _new_context(default)
    _add_rules(context, native, is_native=True)
    if platform.machine() == "x86_64":
        second = _new_context(default)
        _check(seccomp["arch_add"](second, _I386), "i386")
        _check(seccomp["arch_remove"](second, _NATIVE), "a filter for i386 alone")
        _add_rules(second, i386, is_native=False)
        _check(seccomp["merge"](context, second), "to join the filters of two architectures")
        ffi.gc(second, None)  # the merge has freed it
    fd = os.memfd_create("seccomp")
    os.write(fd, key)
    _check(seccomp["export_bpf"](context, fd), "to export the filter")
    return fd
