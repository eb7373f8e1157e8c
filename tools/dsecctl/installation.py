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
_RAISED_POOL = re.compile(r"(?m)^# (\S+) was (\d+)\n\1 = (\d+)$")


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


def _restart_daemon() -> None:
    """Restart the daemon. If that fails, raise with what it has said, which has the remedy."""
    try:
        _run(("systemctl", "restart", "dsecd"))
    except Unavailable:
        journal = ["journalctl", "--unit=dsecd", "--output=cat", "--lines=8"]
        said = subprocess.run(journal, capture_output=True, text=True).stdout
        raise Unavailable(f"the daemon did not start:\n{said}") from None


def _earlier_sizes() -> dict[str, int]:
    """Return the size that each pool had before `install`, unless someone has changed it since."""
    text = _SYSCTL_FILE.read_text() if _SYSCTL_FILE.is_file() else ""
    live = shared_pools.sizes()
    found = _RAISED_POOL.findall(text)
    return {name: int(earlier) for name, earlier, ours in found if live.get(name) == int(ours)}


def _resize(name: str, size: int) -> Step:
    file = shared_pools.file_of(name)
    return Step(f"set {name} to {size}", partial(file.write_text, str(size)))


def _sysctl_steps(sandboxes: int) -> Iterator[Step]:
    """Yield the steps that raise the pools which are too small, now and at each boot."""
    live = shared_pools.sizes()
    earlier = live | _earlier_sizes()
    text = "# Room for DSec's sandboxes. `dsecctl install` writes this file anew each time.\n"
    for name, needed in shared_pools.too_small(earlier, sandboxes).items():
        if os.access(shared_pools.file_of(name), os.W_OK):  # In a container it may be read-only.
            text += f"# {name} was {earlier[name]}\n{name} = {max(needed, live[name])}\n"
            if live[name] < needed:
                yield _resize(name, needed)
    if not _has_text(_SYSCTL_FILE, text):
        yield Step(f"write {_SYSCTL_FILE}", partial(_write, _SYSCTL_FILE, text))


def _unit_text(template: Path) -> str:
    """Return a unit that runs this installation's programs, wherever those are."""

    def quoted(match: re.Match[str]) -> str:
        return json.dumps(f"{_PROGRAMS}/{match[1]}", ensure_ascii=False).replace("%", "%%")

    return re.sub(r"/opt/dsec/bin/(\w+)", quoted, template.read_text())


def _units() -> dict[Path, str]:
    """Return the text of each unit, but for those that the administrator has masked."""
    templates = {_UNIT_DIRECTORY / each.name: each for each in sorted(_PACKAGED.glob("*.service"))}
    return {
        path: _unit_text(template)
        for path, template in templates.items()
        if path.resolve() != Path(os.devnull)
    }


def _files() -> dict[Path, str]:
    return _units() | {
        NEEDRESTART_FILE: (_PACKAGED / "needrestart.conf").read_text(),
        _UDEV_FILE: (_PACKAGED / "udev.rules").read_text(),
    }


def _options_in(unit: str) -> list[str]:
    """Return what follows the program in each of a unit's commands."""
    return re.findall(r'(?m)^ExecStart=(?:".*?"|\S+)(.*)', unit)


def _check_can_install() -> None:
    if missing := [each for each in _LINKS.values() if not each.exists()]:
        raise Unsupported(f"there is no {missing[0]}; install DSec into a virtual environment")
    for path, text in _units().items():
        if path.is_file() and _options_in(path.read_text(errors="replace")) != _options_in(text):
            raise Unsupported(
                f"{path} has options of your own. Move them to {node_config.DEFAULT_FILE} or to "
                f"`systemctl edit {path.name}`, remove that file, and run this again"
            )


def _has_text(path: Path, text: str) -> bool:
    return path.is_file() and path.read_bytes() == text.encode()


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(mode=0o755, parents=True, exist_ok=True)
    replace_file(path, text, mode=0o644)


def _link(path: Path, target: Path) -> None:
    path.parent.mkdir(mode=0o755, parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.symlink_to(target)


def _keep_a_copy(path: Path) -> Iterator[Step]:
    """Yield the step that keeps whatever else is at a path, which may be the user's own work."""
    kept = _KEPT_DIRECTORY / f"{path.name}.{time.strftime('%Y%m%d-%H%M%S')}"

    def copy() -> None:
        _KEPT_DIRECTORY.mkdir(parents=True, exist_ok=True)
        shutil.copy2(path, kept, follow_symlinks=False)

    if os.path.lexists(path):
        yield Step(f"keep a copy of {path} as {kept}", copy)


def _reload_steps() -> Iterator[Step]:
    yield _command("systemctl", "daemon-reload")
    if Path("/run/udev/control").exists():
        yield _command("udevadm", "control", "--reload")


def _check_host() -> None:
    if not Path("/run/systemd/system").is_dir():
        raise Unsupported("this host does not run systemd; have its service manager run `dsecd`")
    if os.geteuid() != 0:
        raise Unsupported("this needs root: run it with sudo")


def steps_to_install(*, starts: bool) -> Iterator[Step]:
    """Yield the steps. A file that is already as it should be needs none."""
    _check_host()
    _check_can_install()
    config = node_config.load(node_config.DEFAULT_FILE)
    yield from _sysctl_steps(KernelCost.on_this_host().most_sandboxes(config.max_sandboxes))
    for path, text in _files().items():
        if not _has_text(path, text):
            yield from _keep_a_copy(path)
            yield Step(f"write {path}", partial(_write, path, text))
    for path, target in _LINKS.items():
        if path.resolve() != target.resolve():
            yield from _keep_a_copy(path)
            yield Step(f"link {path} to {target}", partial(_link, path, target))
    if not node_config.DEFAULT_FILE.exists():
        file = node_config.DEFAULT_FILE
        yield Step(f"write {file}", partial(_write, file, _EMPTY_CONFIG))
    yield from _reload_steps()
    yield _command("systemctl", "enable", "dsecd")
    if starts:
        yield Step("run systemctl restart dsecd", _restart_daemon)


def _remove_empty_directories() -> None:
    """Remove the directories that may have been made only for DSec's files."""
    for directory in (node_config.DEFAULT_FILE.parent, *NEEDRESTART_FILE.parents[:2]):
        if directory.is_dir() and not any(directory.iterdir()):
            directory.rmdir()


def steps_to_uninstall() -> Iterator[Step]:
    """Yield the steps. They keep the state directory, and every file that the user has changed."""
    _check_host()
    if units := [path.name for path in _units() if path.exists()]:
        stop = _command("systemctl", "disable", "--now", *units)
        yield Step(f"end all sandboxes: {stop.description}", stop.do)
        yield Step("undo the node's swap file and KSM, if it has any", leftovers.undo_abandoned)
    for name, size in _earlier_sizes().items():
        yield _resize(name, size)
    if _SYSCTL_FILE.exists():
        yield Step(f"remove {_SYSCTL_FILE}", _SYSCTL_FILE.unlink)
    for path, text in _files().items():
        if os.path.lexists(path):
            if not _has_text(path, text):
                yield from _keep_a_copy(path)
            yield Step(f"remove {path}", path.unlink)
    for path, target in _LINKS.items():
        if path != target and path.is_symlink() and path.readlink() == target:
            yield Step(f"remove {path}", path.unlink)
    if _has_text(node_config.DEFAULT_FILE, _EMPTY_CONFIG):
        yield Step(f"remove {node_config.DEFAULT_FILE}", node_config.DEFAULT_FILE.unlink)
    yield Step("remove /etc/dsec and /etc/needrestart if they are empty", _remove_empty_directories)
    yield from _reload_steps()
