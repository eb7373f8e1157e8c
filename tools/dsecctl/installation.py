"""Plans the steps that install a node on a host with systemd, and those that undo that."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sysconfig
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from dsec.dsecd.config import node_config
from dsec.dsecd.host import leftovers
from dsec.memory.kernel_cost import KernelCost
from dsec.tools.dsecctl import shared_pools
from libdsec import Unavailable, Unsupported
from libdsec.atomic_files import replace_file

NEEDRESTART_FILE = Path("/etc/needrestart/conf.d/dsec.conf")
_UDEV_FILE = Path("/etc/udev/rules.d/59-dsec.rules")
_SYSCTL_FILE = Path("/etc/sysctl.d/60-dsec.conf")
_UNIT_DIRECTORY = Path("/etc/systemd/system")
_KEPT_DIRECTORY = Path("/etc/dsec/replaced")
_PACKAGED = Path(__file__).parents[2] / "packaging"
_PROGRAMS = Path(sysconfig.get_path("scripts"))
_LINKS = {Path("/usr/local/bin", name): _PROGRAMS / name for name in ("dsecctl", "dsecd")}
_EMPTY_CONFIG = "# The settings of dsecd, which DSec's docs/configuration.md lists.\n"
_EARLIER_SIZE = re.compile(r"(?m)^# (\S+) was (\d+)$")


@dataclass(frozen=True)
class Step:
    """One change to the host, and the words that show it to the user beforehand."""

    description: str
    do: Callable[[], object]


def _run(words: tuple[str, ...]) -> None:
    done = subprocess.run(words, capture_output=True, text=True)
    if done.returncode:
        raise Unavailable(f"`{shlex.join(words)}` failed: {done.stderr.strip()}")


def _command(*words: str) -> Step:
    return Step(f"run {shlex.join(words)}", partial(_run, words))


def _earlier_sizes() -> dict[str, int]:
    """Return the size that each pool had before an installation raised it."""
    text = _SYSCTL_FILE.read_text() if _SYSCTL_FILE.is_file() else ""
    return {name: int(size) for name, size in _EARLIER_SIZE.findall(text)}


def _sysctl_text(sandboxes: int) -> str:
    """Return settings that raise the pools which are too small, and lower none."""
    sizes = shared_pools.sizes() | _earlier_sizes()
    text = f"# Room for {sandboxes} sandboxes. `dsecctl uninstall` puts the earlier sizes back.\n"
    for name, size in shared_pools.too_small(sizes, sandboxes).items():
        text += f"# {name} was {sizes[name]}\n{name} = {size}\n"
    return text


def _unit_text(template: Path) -> str:
    """Return a unit that runs this installation's programs, wherever those are."""

    def quoted(match: re.Match[str]) -> str:
        return json.dumps(f"{_PROGRAMS}/{match[1]}", ensure_ascii=False).replace("%", "%%")

    return re.sub(r"/opt/dsec/bin/(\w+)", quoted, template.read_text())


def _units() -> dict[Path, str]:
    templates = sorted(_PACKAGED.glob("*.service"))
    return {_UNIT_DIRECTORY / each.name: _unit_text(each) for each in templates}


def _files(config: node_config.Config) -> dict[Path, str]:
    sandboxes = KernelCost.on_this_host().most_sandboxes(config.max_sandboxes)
    return _units() | {
        NEEDRESTART_FILE: (_PACKAGED / "needrestart.conf").read_text(),
        _UDEV_FILE: (_PACKAGED / "udev.rules").read_text(),
        _SYSCTL_FILE: _sysctl_text(sandboxes),
    }


def _has_text(path: Path, text: str) -> bool:
    return path.is_file() and path.read_bytes() == text.encode()


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(mode=0o755, parents=True, exist_ok=True)
    replace_file(path, text, mode=0o644)


def _link(path: Path, target: Path) -> None:
    path.parent.mkdir(mode=0o755, parents=True, exist_ok=True)
    path.symlink_to(target)


def _set_aside(path: Path) -> Iterator[Step]:
    """Yield the step that keeps whatever else is at a path, which may be the user's own work."""
    kept = _KEPT_DIRECTORY / f"{path.name}.{time.strftime('%Y%m%d-%H%M%S')}"

    def move() -> None:
        _KEPT_DIRECTORY.mkdir(parents=True, exist_ok=True)
        shutil.move(path, kept)

    if os.path.lexists(path):
        yield Step(f"move {path} to {kept}", move)


def _reload_steps() -> Iterator[Step]:
    yield _command("systemctl", "daemon-reload")
    if Path("/run/udev/control").exists():
        yield _command("udevadm", "control", "--reload")


def _check_host() -> node_config.Config:
    """Refuse a host on which this cannot be done, and return its node's settings."""
    if not Path("/run/systemd/system").is_dir():
        raise Unsupported("this host does not run systemd; have its service manager run `dsecd`")
    if os.geteuid() != 0:
        raise Unsupported("this needs root: run it with sudo")
    return node_config.load(node_config.DEFAULT_FILE)


def steps_to_install(*, starts: bool) -> Iterator[Step]:
    """Yield the steps. A file that is already as it should be needs none."""
    config = _check_host()
    for path, text in _files(config).items():
        if not _has_text(path, text):
            yield from _set_aside(path)
            yield Step(f"write {path}", partial(_write, path, text))
    for path, target in _LINKS.items():
        if path.resolve() != target.resolve():
            yield from _set_aside(path)
            yield Step(f"link {path} to {target}", partial(_link, path, target))
    if not node_config.DEFAULT_FILE.exists():
        file = node_config.DEFAULT_FILE
        yield Step(f"write {file}", partial(_write, file, _EMPTY_CONFIG))
    yield _command("sysctl", "--load", str(_SYSCTL_FILE))
    yield from _reload_steps()
    yield _command("systemctl", "enable", "dsecd")
    if starts:
        yield _command("systemctl", "restart", "dsecd")


def _remove_empty_directories() -> None:
    """Remove the directories that may have been made only for DSec's files."""
    for directory in (node_config.DEFAULT_FILE.parent, *NEEDRESTART_FILE.parents[:2]):
        if directory.is_dir() and not any(directory.iterdir()):
            directory.rmdir()


def steps_to_uninstall() -> Iterator[Step]:
    """Yield the steps. They keep the state directory, and every file that the user has changed."""
    config = _check_host()
    if units := [path.name for path in _units() if path.exists()]:
        stop = _command("systemctl", "disable", "--now", *units)
        yield Step(f"end all sandboxes: {stop.description}", stop.do)
        yield Step("undo the node's swap file and KSM, if it has any", leftovers.undo_abandoned)
    for name, size in _earlier_sizes().items():
        yield _command("sysctl", "--write", f"{name}={size}")
    for path, text in _files(config).items():
        if _has_text(path, text):
            yield Step(f"remove {path}", path.unlink)
        else:
            yield from _set_aside(path)
    for path, target in _LINKS.items():
        if path != target and path.is_symlink() and path.readlink() == target:
            yield Step(f"remove {path}", path.unlink)
    if _has_text(node_config.DEFAULT_FILE, _EMPTY_CONFIG):
        yield Step(f"remove {node_config.DEFAULT_FILE}", node_config.DEFAULT_FILE.unlink)
    yield Step("remove /etc/dsec if it is empty", _remove_empty_directories)
    yield from _reload_steps()
