"""Runs a script on either side, DSec or runc. Each run gets a new container on the same root."""

import contextlib
import copy
import json
import platform
import shutil
import subprocess
import tempfile
from pathlib import Path

from dsec.dsecd import _native
from dsec.isolation import cgroup_host
from dsec.tools.harness import cgroup_views
from libdsec import DSecContainerRunArgs, DSecError
from libdsec.sync import DSecClient
from parity import docker_defaults
from parity.root import Root
from parity.suites import Output

_MAX_OUTPUT_BYTES = 64 << 20


def _argv(script: str) -> list[str]:
    """Return the command line that runs a script.

    The `exit` keeps the shell alive, so that under runc no test is process 1.
    """
    return ["/bin/bash", "-c", f"{script}\nexit"]


class Sandboxes:
    """Runs scripts in DSec containers, with every argument at its default."""

    def __init__(self, client: DSecClient, root: Root) -> None:
        self._client = client
        self._args = DSecContainerRunArgs(f"parity-{root.digest[:12]}")
        if not client.list_images():
            client.import_image(root.tarball, self._args.container_image)
        with client.run_container(self._args) as sandbox:
            self.memory_mb = sandbox.info().memory_limit_mb
        self.pids = self._args.pids_limit

    def run(self, script: str, timeout: float) -> Output:
        options = {"timeout": timeout, "max_output_bytes": _MAX_OUTPUT_BYTES}
        try:
            with self._client.run_container(self._args) as sandbox:
                result = sandbox.exec(_argv(script), **options)
        except DSecError as error:
            return Output(None, "", repr(error))
        exit_code = None if result.outcome == "timed_out" else result.exit_code
        return Output(exit_code, result.stdout, result.stderr)


class Runc:
    """Runs scripts under runc as Docker would. Call `cgroup_views.arrange` first."""

    def __init__(self, root: Root, scratch: Path, memory_mb: int, pids: int) -> None:
        self._files = root.unpacked()
        self._scratch = scratch
        version = cgroup_host.find_own_cgroups().version
        self._configuration = docker_defaults.configuration(memory_mb, pids, version)
        program = subprocess.check_output(["runc", "--version"], text=True)
        facts = [self._configuration, docker_defaults.ETC_FILES, program, platform.release()]
        self.description = json.dumps(facts)
        """All that a result depends on, besides the root and the script."""

    def run(self, script: str, timeout: float) -> Output:
        with contextlib.ExitStack() as stack:
            bundle = Path(tempfile.mkdtemp(prefix="runc-", dir=self._scratch))
            stack.callback(shutil.rmtree, bundle)
            self._write_bundle(bundle, script)
            self._mount_root(bundle)
            stack.callback(_native.unmount, bundle / "root")
            runc = ["runc", "--root", bundle / "state"]
            stack.callback(subprocess.run, [*runc, "delete", "--force", bundle.name], check=True)
            try:
                done = subprocess.run(
                    [*runc, "run", "--bundle", bundle, bundle.name],
                    stdin=subprocess.DEVNULL,
                    capture_output=True,
                    timeout=timeout,
                )
                exit_code, streams = done.returncode, (done.stdout, done.stderr)
            except subprocess.TimeoutExpired as late:
                exit_code, streams = None, (late.stdout or b"", late.stderr or b"")
        return Output(exit_code, *(data.decode(errors="replace") for data in streams))

    def _write_bundle(self, bundle: Path, script: str) -> None:
        configuration = copy.deepcopy(self._configuration)
        configuration["process"]["args"] = _argv(script)
        configuration["linux"]["cgroupsPath"] = str(cgroup_views.path_of_run() / bundle.name)
        (bundle / "config.json").write_text(json.dumps(configuration))
        for name, text in docker_defaults.ETC_FILES.items():
            (bundle / name).write_text(text)

    def _mount_root(self, bundle: Path) -> None:
        """Mount a container's root as an overlay.

        Docker does not use `volatile`, but without it each unmount would sync the host's disk.
        """
        for name in ("root", "upper", "work"):
            (bundle / name).mkdir()
        (bundle / "upper").chmod(0o755)
        options = f"lowerdir={self._files},upperdir=upper,workdir=work,index=off,volatile"
        subprocess.run(
            ["mount", "-t", "overlay", "-o", options, "overlay", "root"], cwd=bundle, check=True
        )
