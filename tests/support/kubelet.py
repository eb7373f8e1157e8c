"""Runs the containers of rendered pods under runc, as the kubelet and containerd would.

It knows only the fields that DSec's chart uses. All its pods share one network namespace, which
stands for the host's, and in which the given names lead to loopback. It needs cgroup v2.
"""

import contextlib
import itertools
import json
import os
import re
import select
import shutil
import signal
import stat
import subprocess
from pathlib import Path

from dsec.isolation import cgroup_host
from dsec.isolation.network import namespaces
from support.nodes import SLOWNESS, wait_until

HOST_IP = "10.78.0.1"
_ID_RANGES = Path("/run/dsec/id-ranges")
_STANDARD_MOUNTS = [
    ("/proc", "proc", ["nosuid", "noexec", "nodev"]),
    ("/dev", "tmpfs", ["nosuid", "mode=755", "size=65536k"]),
    ("/dev/pts", "devpts", ["nosuid", "noexec", "newinstance", "ptmxmode=0666", "mode=0620"]),
    ("/dev/shm", "tmpfs", ["nosuid", "noexec", "nodev", "size=65536k"]),
    ("/dev/mqueue", "mqueue", ["nosuid", "noexec", "nodev"]),
]


def _own_capabilities():
    """Return this process's capabilities. A privileged container gets those of its runtime."""
    description = subprocess.check_output(["setpriv", "--dump"], text=True)
    names = re.search(r"Capability bounding set: (.*)", description)[1]
    return [f"CAP_{name.upper()}" for name in names.split(",")]


def _host_devices():
    """Return the device files that the host has now. A privileged container gets no later ones."""
    devices = []
    for path in Path("/dev").iterdir():
        status = path.lstat()
        kind = {stat.S_IFCHR: "c", stat.S_IFBLK: "b"}.get(stat.S_IFMT(status.st_mode))
        if kind and path.name not in ("console", "ptmx"):
            numbers = {"major": os.major(status.st_rdev), "minor": os.minor(status.st_rdev)}
            mode = stat.S_IMODE(status.st_mode)
            devices.append({"path": str(path), "type": kind, "fileMode": mode, **numbers})
    return devices


def _bind(source, destination, *, is_read_only=False):
    options = ["rbind", "rprivate", "ro" if is_read_only else "rw"]
    return {"destination": destination, "type": "bind", "source": str(source), "options": options}


class Pod:
    """The one container of a running pod. `log` has what it printed."""

    def __init__(self, kubelet, name, spec):
        self._kubelet = kubelet
        self._name = name
        self._spec = spec
        [self._container] = spec["containers"]
        self._id = f"{name}-{next(kubelet.numbers)}"
        self._bundle = kubelet.directory / self._id
        self.log = kubelet.directory / f"{self._id}.log"
        self.cgroup = kubelet.cgroup / self._id
        fields = {"status.hostIP": HOST_IP, "metadata.name": name}
        self._env = {
            each["name"]: each.get("value") or fields[each["valueFrom"]["fieldRef"]["fieldPath"]]
            for each in self._container.get("env", ())
        }
        self._cleanups = contextlib.ExitStack()
        kubelet.cleanups.callback(self.remove)
        self._start()

    def _expand(self, text):
        return re.sub(r"\$\((\w+)\)", lambda found: self._env[found[1]], text)

    def _write_files(self, directory, files, mode):
        group = self._spec.get("securityContext", {}).get("fsGroup", 0)
        for name, text in files.items():
            file = directory / name
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text)
            os.chown(file, 0, group)
            file.chmod(mode)

    def _make_volume(self, name):
        """Return the directory on the host that has a volume's content."""
        kubelet = self._kubelet
        volume = next((each for each in self._spec["volumes"] if each["name"] == name), None)
        if volume is None or "emptyDir" in volume:  # Only a StatefulSet's claim is not listed.
            directory = kubelet.host_path(f"/volumes/{self._id if volume else self._name}/{name}")
            os.chown(directory, 0, self._spec["securityContext"]["fsGroup"])
            directory.chmod(0o2770)
            return directory
        if source := volume.get("hostPath"):
            is_new = source["type"] == "DirectoryOrCreate"
            return kubelet.host_path(source["path"]) if is_new else Path(source["path"])
        directory = self._bundle / "volumes" / name
        if source := volume.get("configMap"):
            self._write_files(
                directory, kubelet.objects["ConfigMap", source["name"]]["data"], 0o644
            )
        elif source := volume.get("secret"):
            files = kubelet.secrets[source["secretName"]]
            self._write_files(directory, files, source["defaultMode"])
        else:
            for source in volume["projected"]["sources"]:
                secret = kubelet.secrets[source["secret"]["name"]]
                files = {each["path"]: secret[each["key"]] for each in source["secret"]["items"]}
                self._write_files(directory, files, volume["projected"]["defaultMode"])
        return directory

    def _mounts(self, *, is_privileged):
        standard = [*_STANDARD_MOUNTS, ("/sys", "sysfs", ["rw" if is_privileged else "ro"])]
        mounts = [
            {"destination": place, "type": kind, "source": kind, "options": options}
            for place, kind, options in standard
        ]
        for name in ("hosts", "resolv.conf"):
            mounts.append(_bind(self._kubelet.directory / name, f"/etc/{name}"))
        for each in self._container["volumeMounts"]:
            source = self._make_volume(each["name"])
            mounts.append(_bind(source, each["mountPath"], is_read_only=each.get("readOnly")))
        return mounts

    def _runtime_config(self):
        container = self._container
        security = self._spec.get("securityContext", {}) | container["securityContext"]
        is_privileged = security.get("privileged", False)
        capabilities = _own_capabilities() if is_privileged else []
        kinds = ["mount", "ipc"]
        if not self._spec.get("hostPID"):
            kinds.append("pid")
        if not is_privileged:
            kinds.append("cgroup")
        network = {"type": "network", "path": f"/proc/{os.getpid()}/fd/{self._kubelet.network}"}
        words = [*container["command"], *container.get("args", ())]
        return {
            "ociVersion": "1.0.2",
            "root": {"path": "root", "readonly": security.get("readOnlyRootFilesystem", False)},
            "process": {
                "args": [self._expand(each) for each in words],
                "env": [*self._kubelet.image.env, *map("=".join, self._env.items())],
                "cwd": container.get("workingDir", "/"),
                "user": {"uid": security.get("runAsUser", 0), "gid": security.get("runAsGroup", 0)},
                "capabilities": dict.fromkeys(("bounding", "effective", "permitted"), capabilities),
                "noNewPrivileges": not security.get("allowPrivilegeEscalation", True),
            },
            "mounts": self._mounts(is_privileged=is_privileged),
            "linux": {
                "namespaces": [network, *({"type": kind} for kind in kinds)],
                "devices": _host_devices() if is_privileged else [],
                "cgroupsPath": cgroup_host.paths_of(self.cgroup)[cgroup_host.UNIFIED],
                "resources": {
                    "devices": [{"allow": is_privileged, "access": "rwm"}],
                    "unified": {"memory.oom.group": "1"},
                },
            },
        }

    def _runc(self, *words, **options):
        command = ["runc", "--root", self._kubelet.directory / "runc", *words]
        return subprocess.run(command, stdin=subprocess.DEVNULL, **options)

    def _start(self):
        for name in ("root", "upper", "work"):
            (self._bundle / name).mkdir(parents=True)
        self._cleanups.callback(shutil.rmtree, self._bundle)
        layers = f"lowerdir={self._kubelet.image_root},upperdir=upper,workdir=work"
        mount = ["mount", "-t", "overlay", "-o", layers, "overlay", "root"]
        subprocess.run(mount, cwd=self._bundle, check=True)
        self._cleanups.callback(subprocess.run, ["umount", self._bundle / "root"], check=True)
        (self._bundle / "config.json").write_text(json.dumps(self._runtime_config()))

        # As under containerd, the output is a pipe whose reader goes with the container.
        with self.log.open("wb") as log:
            reader = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=log)
        self._cleanups.enter_context(reader)
        self._cleanups.callback(reader.terminate)
        pid_file = self._bundle / "pid"
        options = ["--detach", "--bundle", self._bundle, "--pid-file", pid_file]
        done = self._runc("run", *options, self._id, stdout=reader.stdin, stderr=reader.stdin)
        assert done.returncode == 0, wait_until(self.log.read_text)
        self._cleanups.callback(self._runc, "delete", "--force", self._id, check=True)
        self._cleanups.callback(self._kill_all)
        self._pidfd = os.pidfd_open(int(pid_file.read_text()))
        self._cleanups.callback(os.close, self._pidfd)

    def _kill_all(self):
        def is_empty_after_a_kill():
            with contextlib.suppress(FileNotFoundError):
                (self.cgroup / "cgroup.kill").write_text("1")
            return not cgroup_host.is_populated(self.cgroup)

        wait_until(is_empty_after_a_kill)

    def execute(self, *command):
        """Run a command in the container, and return the finished process."""
        return self._runc("exec", self._id, *command, capture_output=True, text=True)

    def probe(self, kind):
        """Run the startup, readiness or liveness probe once, and return the finished process."""
        return self.execute(*self._container[f"{kind}Probe"]["exec"]["command"])

    def has_exited(self, timeout=0):
        return bool(select.select([self._pidfd], [], [], timeout * SLOWNESS)[0])

    def await_ready(self):
        """Wait until the pod logs that it is ready. Probes are too slow in the lab to poll with."""
        wait_until(lambda: self.has_exited(timeout=0.1) or '"ready"' in self.log.read_text(), 120)
        assert not self.has_exited(), self.log.read_text()

    def kill_main_process(self):
        signal.pidfd_send_signal(self._pidfd, signal.SIGKILL)

    def delete(self):
        """Run the hook, send SIGTERM, wait for the exit, and remove the container."""
        if hook := self._container.get("lifecycle"):
            done = self.execute(*hook["preStop"]["exec"]["command"])
            assert done.returncode == 0 or self.has_exited(timeout=5), done.stderr
        with contextlib.suppress(ProcessLookupError):
            signal.pidfd_send_signal(self._pidfd, signal.SIGTERM)
        assert self.has_exited(self._spec.get("terminationGracePeriodSeconds", 30))
        self.remove()

    def remove(self):
        """Kill all that is in the container's cgroup, and remove that and the writable layer."""
        self._cleanups.close()


class Kubelet:
    """One host, which starts the pods of `objects` when it is asked to. `cleanups` ends them."""

    def __init__(self, directory, cleanups, *, image, objects, secrets, names):
        self.directory = directory
        self.cleanups = cleanups
        self.image = image
        self.objects = objects
        self.secrets = secrets
        self.numbers = itertools.count()
        (directory / "hosts").write_text(f"127.0.0.1 localhost {' '.join(names)}\n")
        (directory / "resolv.conf").write_text("nameserver 127.0.0.1\n")
        self.image_root = directory / "image"
        self.image_root.mkdir()
        subprocess.run(
            ["mount", "-t", "erofs", "-o", "ro,loop", image.root, self.image_root], check=True
        )
        cleanups.callback(subprocess.run, ["umount", self.image_root], check=True)
        self.network = namespaces.new()
        cleanups.callback(os.close, self.network)
        with namespaces.inside(self.network):
            lines = f"link set lo up\naddress add {HOST_IP}/32 dev lo\n"
            subprocess.run(["ip", "-batch", "-"], input=lines, text=True, check=True)

        own = cgroup_host.find_own_cgroups().directories[cgroup_host.UNIFIED]
        delegation = cgroup_host.Delegation(own)
        cleanups.callback(delegation.undo)
        self.cgroup = delegation.directory / f"dsec-pods-{directory.name}"
        self.cgroup.mkdir()
        cleanups.callback(cgroup_host.kill_and_remove, [self.cgroup])

        # The tests' other daemons are on this host too, and must not give out the same ids.
        _ID_RANGES.mkdir(mode=0o700, parents=True, exist_ok=True)
        subprocess.run(["mount", "--bind", _ID_RANGES, self.host_path(_ID_RANGES)], check=True)
        cleanups.callback(subprocess.run, ["umount", self.host_path(_ID_RANGES)], check=True)

    def host_path(self, path):
        """Return the directory that stands for one which the kubelet would make on the host."""
        directory = self.directory / "host" / Path(path).relative_to("/")
        directory.mkdir(parents=True, exist_ok=True)
        return directory

    def start(self, kind, name):
        """Start a pod of the workload of that kind and name."""
        spec = self.objects[kind, name]["spec"]["template"]["spec"]
        return Pod(self, f"{name}-0" if kind == "StatefulSet" else name, spec)
