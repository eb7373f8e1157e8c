"""The daemon's configuration file."""

import codecs
import difflib
import grp
import os
import tomllib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from dsec.dsecd.config import languages, services
from dsec.dsecd.config import run_code as run_code_settings
from dsec.dsecd.config.languages import Recipe
from dsec.dsecd.core import certificates
from dsec.isolation import id_ranges
from dsec.lazyfs.names import canonical_name
from dsec.lazyfs.store.urls import canonical_url, folder_of
from libdsec import checks, wire
from libdsec.errors import InvalidArgument, Unsupported

DEFAULT_FILE = Path("/etc/dsec/dsecd.toml")
_MAX_FILE_BYTES = 1 << 20


@dataclass(frozen=True)
class Config:
    """`docs/configuration.md` describes each key."""

    state_dir: Path = Path("/var/lib/dsec")
    socket: Path = Path(wire.DEFAULT_SOCKET)
    store: str | None = None
    store_patience_s: float = 60
    lazy_load: bool | None = None
    cache_dir: Path | None = None
    cache_mb: int | None = None
    unmount_after_s: float = 60
    group: int | None = None
    log_level: str = "info"
    max_sandboxes: int = 8000
    grader_places: int = 32
    max_connections: int = 4096
    stop_sandboxes_on_exit: bool = False
    disk_reserve_mb: int | None = None
    memory_mb: int | None = None
    swap_mb: int | None = None
    prefetch_on_resume: bool = True
    ksm: bool = False
    narrow_cpus: bool = False
    most_stalled_share: float = 0.5
    log_trajectories: bool = True
    log_quota_mb: int = 1024
    log_total_mb: int | None = None
    log_retention_s: float = 7 * 86400
    replay_patience_s: float = 5
    parent_cgroup: Path | None = None
    metrics_address: tuple[str, int] | None = None
    metrics_cert_file: str | None = None
    metrics_key_file: str | None = None
    first_id: int = 1 << 30
    registries: list[str] | None = None
    insecure_registries: list[str] = field(default_factory=list)
    registry_auth_file: Path | None = None
    registry_patience_s: float = 600
    import_concurrency: int = 3
    max_image_mb: int = 64 << 10
    max_image_files: int = 5_000_000
    fncall_slots: int | None = None
    fncall_idle_s: float = 60
    gpu_shares: int = 8
    cdi_dirs: Sequence[Path] = (Path("/etc/cdi"), Path("/var/run/cdi"))
    vm_kernel: str = canonical_name("dsec-kernel")
    vm_templates: bool = True
    vm_balloon: bool = True
    vm_reclaim_after_s: float = 120
    cluster: Path | None = None
    labels: dict[str, str] = field(default_factory=dict)
    languages: dict[str, Recipe] = field(default_factory=dict)
    run_code: run_code_settings.RunCodeSettings | None = None
    services: dict[str, dict[str, Any]] = field(default_factory=dict)

    @property
    def has_own_store(self) -> bool:
        folder = folder_of(self.store or "")
        return folder is not None and folder.resolve() == self.state_dir.resolve() / "store"


def _path(name: str, value: object) -> Path:
    path = Path(checks.text(name, value))
    if not path.is_absolute():
        raise InvalidArgument(f"{name} must be an absolute path, not {value!r}")
    return path


def _group(name: str, value: object) -> int:
    if type(value) is int:
        return checks.integer(name, value, 0, 2**32 - 2)
    try:
        return grp.getgrnam(checks.text(name, value)).gr_gid
    except KeyError:
        raise InvalidArgument(f"{name} is {value!r}, which is no group on this host") from None


def _first_id(name: str, value: object) -> int:
    size = id_ranges.IDS_PER_SANDBOX
    first = checks.integer(name, value, size, 2**31 - id_ranges.SPAN)
    if first % size:
        raise InvalidArgument(f"{name} must be a multiple of {size}, not {first}")
    return first


def _hosts(name: str, value: object) -> list[str]:
    if not isinstance(value, list):
        raise InvalidArgument(f'{name} must be a list, such as ["ghcr.io"], not {value!r}')
    hosts = [checks.text(name, host).strip() for host in value]
    for host in hosts:
        if not host or "/" in host:
            raise InvalidArgument(f"{name} takes HOST or HOST:PORT, not {host!r}")
    return hosts


_KEYS: dict[str, Callable[[str, Any], object]] = {
    "state_dir": _path,
    "socket": _path,
    "store": lambda key, value: canonical_url(key, checks.text(key, value)),
    "store_patience_s": lambda key, value: checks.number(key, value, 0.1, 3600),
    "lazy_load": checks.flag,
    "cache_dir": _path,
    "cache_mb": lambda key, value: checks.integer(key, value, 1, 1 << 30),
    "unmount_after_s": lambda key, value: checks.number(key, value, 0, checks.MAX_SECONDS),
    "group": _group,
    "log_level": lambda key, value: checks.choice(
        key, value, ("debug", "info", "warning", "error")
    ),
    "max_sandboxes": lambda key, value: checks.integer(key, value, 1, id_ranges.RANGES),
    "grader_places": lambda key, value: checks.integer(key, value, 0, 256),
    "max_connections": lambda key, value: checks.integer(key, value, 1, 1 << 20),
    "stop_sandboxes_on_exit": checks.flag,
    "disk_reserve_mb": lambda key, value: checks.integer(key, value, 1, 1 << 30),
    "memory_mb": lambda key, value: checks.integer(key, value, 64, 1 << 30),
    "swap_mb": lambda key, value: checks.integer(key, value, 1, 1 << 30),
    "prefetch_on_resume": checks.flag,
    "ksm": checks.flag,
    "narrow_cpus": checks.flag,
    "most_stalled_share": lambda key, value: checks.number(key, value, 0.01, 1),
    "log_trajectories": checks.flag,
    "log_quota_mb": lambda key, value: checks.integer(key, value, 1, 1 << 30),
    "log_total_mb": lambda key, value: checks.integer(key, value, 1, 1 << 30),
    "log_retention_s": checks.seconds,
    "replay_patience_s": checks.seconds,
    "parent_cgroup": _path,
    "metrics_address": checks.host_and_port,
    "metrics_cert_file": checks.text,
    "metrics_key_file": checks.text,
    "first_id": _first_id,
    "registries": _hosts,
    "insecure_registries": _hosts,
    "registry_auth_file": _path,
    "registry_patience_s": lambda key, value: checks.number(key, value, 0, 86400),
    "import_concurrency": lambda key, value: checks.integer(key, value, 1, 64),
    "max_image_mb": lambda key, value: checks.integer(key, value, 1, 1 << 24),
    "max_image_files": lambda key, value: checks.integer(key, value, 1, 1 << 30),
    "fncall_slots": lambda key, value: checks.integer(key, value, 1, 1024),
    "fncall_idle_s": checks.seconds,
    "gpu_shares": lambda key, value: checks.integer(key, value, 1, 1024),
    "cdi_dirs": lambda key, value: [_path(key, each) for each in checks.items(key, value, 16)],
    "vm_kernel": lambda key, value: canonical_name(checks.text(key, value)),
    "vm_templates": checks.flag,
    "vm_balloon": checks.flag,
    "vm_reclaim_after_s": lambda key, value: checks.number(key, value, 0.1, 86400),
    "cluster": _path,
    "labels": lambda key, value: checks.text_map(key, value, 64, 1024),
    "languages": languages.checked,
    "run_code": run_code_settings.checked,
    "services": services.checked,
}


def with_storage(config: Config, store: str | None) -> Config:
    """Settles where the store and the cache are. `store` is the option, if it was given."""
    if store is not None:
        store = canonical_url("--store", store if "://" in store else os.path.abspath(store))
    state = config.state_dir.resolve()
    store = store or config.store or f"file://{state}/store"
    cache = (config.cache_dir or state / "cache").resolve()
    folder = (folder := folder_of(store)) and folder.resolve()
    for name, path in (("store", folder), ("cache", cache)):
        if path and path != state / name and path.is_relative_to(state):
            raise InvalidArgument(f"within the state folder, the {name} can only be {state / name}")
    config = replace(config, store=store, cache_dir=cache)
    lazy = not config.has_own_store if config.lazy_load is None else config.lazy_load
    return replace(config, lazy_load=lazy)


def parse(data: bytes) -> Config:
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        document = tomllib.loads(data.decode("utf-16" if wide else "utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(f"it is not valid TOML in UTF-8: {error}") from None
    for key in document:
        if key not in _KEYS:
            close = difflib.get_close_matches(key.lower(), _KEYS, 1)
            hint = f"did you mean {close[0]!r}?" if close else f"the keys are {', '.join(_KEYS)}"
            raise InvalidArgument(f"unknown key {key!r}; {hint}")
    values: dict[str, Any] = {key: _KEYS[key](key, value) for key, value in document.items()}
    config = Config(**values)
    if config.metrics_address:
        host = config.metrics_address[0]
        certificates.check_settings(
            "metrics_", host, config.metrics_cert_file, config.metrics_key_file
        )
    return config


def load(path: Path | None) -> Config:
    """Reads `path`, else $DSEC_CONFIG, else the default file if there is one."""
    path = path or Path(os.environ.get("DSEC_CONFIG") or DEFAULT_FILE)
    if path == DEFAULT_FILE and not path.exists():
        return Config()
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
        if len(data) > _MAX_FILE_BYTES:
            raise InvalidArgument(f"it is over {_MAX_FILE_BYTES} bytes")
        return parse(data)
    except OSError as error:
        raise InvalidArgument(f"cannot read {path}: {error.strerror}") from None
    except (InvalidArgument, Unsupported) as error:
        raise type(error)(f"{path}: {error}") from None
