"""The OCI configuration that Docker gives runc for `docker run --network none`.

The system call filter is Docker's own file, which is fetched from a Debian package when it is first
needed. The rest follows `oci/defaults.go` in that package.
"""

import json
import platform
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from libdsec import Unavailable
from parity.root import CACHE

_PACKAGE = "golang-github-docker-docker-dev"
_PROFILE = "usr/share/gocode/src/github.com/docker/docker/profiles/seccomp/default.json"
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}

_CAPABILITIES = [
    f"CAP_{name}"
    for name in (
        *("AUDIT_WRITE", "CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "MKNOD"),
        *("NET_BIND_SERVICE", "NET_RAW", "SETFCAP", "SETGID", "SETPCAP", "SETUID", "SYS_CHROOT"),
    )
]
_MOUNTS = (
    ("/proc", "proc", "nosuid,noexec,nodev"),
    ("/dev", "tmpfs", "nosuid,strictatime,mode=755,size=65536k"),
    ("/dev/pts", "devpts", "nosuid,noexec,newinstance,ptmxmode=0666,mode=0620,gid=5"),
    ("/sys", "sysfs", "nosuid,noexec,nodev,ro"),
    ("/sys/fs/cgroup", "cgroup", "nosuid,noexec,nodev,ro"),
    ("/dev/mqueue", "mqueue", "nosuid,noexec,nodev"),
    ("/dev/shm", "tmpfs", "nosuid,noexec,nodev,mode=1777,size=65536k"),
)
_MASKED = [
    *("/proc/acpi", "/proc/asound", "/proc/kcore", "/proc/keys", "/proc/latency_stats"),
    *("/proc/sched_debug", "/proc/scsi", "/proc/timer_list", "/proc/timer_stats", "/sys/firmware"),
]
_READ_ONLY = ["/proc/bus", "/proc/fs", "/proc/irq", "/proc/sys", "/proc/sysrq-trigger"]
_HOSTNAME = "0123456789ab"

ETC_FILES = {
    "hostname": f"{_HOSTNAME}\n",
    # On Docker's default network a container's own name resolves, and so it does here.
    "hosts": (
        f"127.0.0.1 localhost\n::1 localhost ip6-localhost ip6-loopback\n127.0.1.1 {_HOSTNAME}\n"
    ),
    "resolv.conf": "",
}
"""The files that Docker mounts into /etc. They have to be in the bundle's directory."""


def seccomp_profile() -> dict[str, Any]:
    """Return Docker's default profile, in Docker's own format."""
    kept = CACHE / "docker-seccomp.json"
    if not kept.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as directory:
            download = ["apt-get", "download", "-qq", "-oAPT::Sandbox::User=root", _PACKAGE]
            if subprocess.run(download, cwd=directory).returncode != 0:
                raise Unavailable(f"cannot download {_PACKAGE}: try `apt-get update`")
            [package] = Path(directory).glob("*.deb")
            subprocess.run(["dpkg-deb", "--extract", package, directory], check=True)
            Path(directory, _PROFILE).rename(kept)
    return json.loads(kept.read_text())


def _version(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)[:2]]


def _conditions(stated: dict[str, Any]) -> list[bool]:
    """Return whether each condition in `includes` or `excludes` holds for a default container."""
    found = [name in _CAPABILITIES for name in stated.get("caps", ())]
    if "arches" in stated:
        found.append(_ARCHITECTURES[platform.machine()] in stated["arches"])
    if "minKernel" in stated:
        found.append(_version(platform.release()) >= _version(stated["minKernel"]))
    return found


def to_oci_seccomp(profile: dict[str, Any]) -> dict[str, Any]:
    """Keep the rules that Docker would keep on this host, in the format that runc reads."""
    native = f"SCMP_ARCH_{platform.machine().upper()}"
    [family] = [each for each in profile["archMap"] if each["architecture"] == native]
    rules = [
        {key: rule[key] for key in ("names", "action", "args", "errnoRet") if rule.get(key)}
        for rule in profile["syscalls"]
        if all(_conditions(rule.get("includes", {})))
        and not any(_conditions(rule.get("excludes", {})))
    ]
    defaults = {key: value for key, value in profile.items() if key.startswith("default")}
    return defaults | {"architectures": [native, *family["subArchitectures"]], "syscalls": rules}


def configuration(memory_mb: int, pids: int, cgroup_version: int) -> dict[str, Any]:
    """Return a `config.json` that lacks only the command and the cgroup's path."""
    namespaces = ["mount", "network", "uts", "pid", "ipc"]
    if cgroup_version == 2:
        namespaces.append("cgroup")
    mounts = [
        {"destination": path, "type": kind, "source": kind, "options": options.split(",")}
        for path, kind, options in _MOUNTS
    ]
    mounts += [
        {"destination": f"/etc/{name}", "type": "bind", "source": name, "options": ["rbind"]}
        for name in ETC_FILES
    ]
    path = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
    return {
        "ociVersion": "1.0.2",
        "root": {"path": "root"},
        "hostname": _HOSTNAME,
        "mounts": mounts,
        "process": {
            "user": {"uid": 0, "gid": 0, "additionalGids": [0]},
            "cwd": "/",
            "env": [f"PATH={path}", f"HOSTNAME={_HOSTNAME}"],
            "capabilities": dict.fromkeys(("bounding", "permitted", "effective"), _CAPABILITIES),
        },
        "linux": {
            "namespaces": [{"type": name} for name in namespaces],
            "maskedPaths": _MASKED,
            "readonlyPaths": _READ_ONLY,
            "sysctl": {
                "net.ipv4.ip_unprivileged_port_start": "0",
                "net.ipv4.ping_group_range": "0 2147483647",
            },
            "resources": {
                "devices": [{"allow": False, "access": "rwm"}],  # runc adds /dev/null and its like
                "memory": {"limit": memory_mb << 20},
                "pids": {"limit": pids},
            },
            "seccomp": to_oci_seccomp(seccomp_profile()),
        },
    }
