"""The table of benchmark cases. It imports none of them, so that any system can list them."""

from typing import NamedTuple

# The two images that cases run on.
STARTER = "debian"
LARGE = "dsec-bench-large"
LARGE_PACKAGES = (
    "build-essential,gfortran,clang,cmake,python3-dev,python3-pytest,python3-scipy,"
    "libpython3.11-testsuite,zlib1g-dev"
)
LARGE_SUITE = "bookworm"
"""The large image's release is fixed, since tasks name tests of its Python and SciPy."""


class Case(NamedTuple):
    """Where a case is implemented, and what the runner must prepare for it."""

    function: str
    """The coroutine function that runs it, as MODULE.NAME within the package `cases`."""
    image: str = STARTER
    is_remote: bool = False
    """Whether it needs its image in S3 and in a registry. It then gets a `Remote` too."""
    needs_kernel: bool = False
    is_its_own_peer: bool = False
    """Whether its peer is DSec too, with another setting or load."""


# The quick cases, which run when none is named.
USUAL = {
    "lifecycle": Case("containers.lifecycle"),
    "exec": Case("containers.execute"),
    "burst": Case("containers.burst"),
    "stop": Case("containers.stop"),
    "session": Case("interaction.session"),
    "files": Case("interaction.files"),
    "fork": Case("forks.fork"),
}
CASES = USUAL | {
    "scaling": Case("scaling.scaling", is_its_own_peer=True),
    "copy-again": Case("forks.again"),
    "store-size": Case("stores.size", is_its_own_peer=True),
    "tree": Case("trees.tree"),
    "build": Case("builds.build"),
    "docker-api": Case("docker_api.docker_api"),
    "job-size": Case("jobs.job_size", is_its_own_peer=True),
    "cli": Case("interaction.command_line"),
    "fncall": Case("fncalls.fncall", LARGE),
    "fncall-burst": Case("fncalls.burst", LARGE),
    "rules": Case("network.rules"),
    "domain": Case("network.domain"),
    "packages": Case("packages.packages"),
    "linked": Case("network.linked", is_its_own_peer=True),
    "cluster-exec": Case("clusters.execute", is_its_own_peer=True),
    "cluster-placement": Case("clusters.placement"),
    "vm-start": Case("vms.start", needs_kernel=True, is_its_own_peer=True),
    "vm-dax": Case("vms.dax", needs_kernel=True),
    "vm-balloon": Case("vms.balloon", needs_kernel=True),
    "vm-fork": Case("vms.fork", needs_kernel=True),
    "vm-restore": Case("vms.restore", needs_kernel=True),
    "density": Case("density.density", is_its_own_peer=True),
    "pause": Case("density.pause", is_its_own_peer=True),
    "ksm": Case("density.ksm"),
    "classes": Case("density.classes", is_its_own_peer=True),
    "overcommit": Case("density.overcommit", is_its_own_peer=True),
    "cold-start": Case("layers.cold_start", LARGE, is_remote=True),
    "prefetch": Case("layers.prefetch", LARGE, is_remote=True, is_its_own_peer=True),
    "cached": Case("layers.cached", LARGE, is_remote=True),
    "cold-read": Case("layers.cold_read", LARGE, is_remote=True, is_its_own_peer=True),
    "workspace": Case("layers.workspace", LARGE, is_remote=True),
    "mixed": Case("mixed.mixed", LARGE, is_remote=True),
}
