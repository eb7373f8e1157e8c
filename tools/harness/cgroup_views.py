"""Keeps the containers of crun and runc inside the benchmark's own cgroups.

Those programs take one cgroup path for all hierarchies, and crun resolves even a relative one from
the root. On cgroup v2 there is one hierarchy, so the path can simply be that of the run. On v1 the
run's path differs from one hierarchy to the next. So this process gets a mount namespace in which
each hierarchy's root is the cgroup above the run's, as in a Docker container.
"""

import functools
from pathlib import Path

from dsec.dsecd import _native
from dsec.isolation import cgroup_host
from dsec.isolation.cgroup_host import RUN_PREFIX, UNIFIED
from dsec.tools.harness.bounded_run import BoundedRun


def _mount_point(directory: Path) -> Path:
    return next(path for path in (directory, *directory.parents) if path.is_mount())


@functools.cache
def path_of_run() -> Path:
    """Return the cgroup path of this run, as crun and runc need it. Call `arrange` first."""
    own = cgroup_host.find_own_cgroups().directory("memory")
    run = next(path for path in (own, *own.parents) if path.name.startswith(RUN_PREFIX))
    return "/" / run.relative_to(_mount_point(run))


def arrange(run: BoundedRun) -> None:
    """Give this process its own view of the cgroup mounts. Call it before starting any thread."""
    _native.enter_private_mount_namespace()
    if cgroup_host.find_own_cgroups().version == 2:
        return
    directories = cgroup_host.cgroups_in_each_tree()
    unified = directories.pop(UNIFIED)
    for directory in set(directories.values()):
        parent = directory.parent if directory.name == run.name else directory
        run.remove_cgroup_at_end(parent / run.name)  # the peers make it in the other trees too
        tree = _mount_point(parent)
        if parent != tree:
            _replace_mount(tree, parent, run)
    # Debian's crun refuses a v2 tree beside v1 controllers, so move that out of its sight.
    aside = run.make_directory(Path("/tmp"), "dsec-bench-")
    _native.mount(_mount_point(unified), aside, "", _native.lib.MS_BIND)
    _native.unmount(_mount_point(unified))


def _replace_mount(tree: Path, new_root: Path, run: BoundedRun) -> None:
    """Mount `new_root` in place of the hierarchy at `tree`.

    The old mount must go, since programs find a hierarchy by its first line in the mount table.
    """
    aside = run.make_directory(Path("/tmp"), "dsec-bench-")
    _native.mount(new_root, aside, "", _native.lib.MS_BIND)
    _native.unmount(tree)
    _native.mount(aside, tree, "", _native.lib.MS_BIND)
    _native.unmount(aside)
