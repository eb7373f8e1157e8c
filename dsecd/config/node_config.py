"""Reads and checks the daemon's configuration file."""

import codecs
import difflib
import grp
import os
import re
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

from dsec.dsecd.config import proxies
from dsec.dsecd.config.languages import Language
from dsec.dsecd.config.languages import checked as checked_languages
from dsec.dsecd.config.run_code import RunCodeSettings
from dsec.dsecd.config.run_code import checked as checked_run_code
from dsec.dsecd.config.services import checked as checked_services
from dsec.dsecd.core import certificates
from dsec.isolation import id_ranges
from dsec.lazyfs.names import canonical_name
from dsec.lazyfs.store.urls import canonical_url, directory_of
from libdsec import checks, wire
from libdsec.errors import InvalidArgument, Unsupported
from libdsec.protocol.decoding import Check, decoder_of
from libdsec.protocol.shards import MAX_SHARDS

DEFAULT_FILE = Path("/etc/dsec/dsecd.toml")
_MAX_FILE_BYTES = 1 << 20
_CORES_PER_SHARD = 8
_MOST_SHARDS_BY_DEFAULT = 32
_POSITIVE = Check(checks.integer, 1, 1 << 30)


def _path(name: str, value: object) -> Path:
    path = Path(checks.text(name, value))
    if not path.is_absolute():
        raise InvalidArgument(f"{name} must be an absolute path, not {value!r}")
    return path


def _mirror_urls(name: str, value: object) -> list[str]:
    pattern = r"https?://[^/@\s]+(/\S*)?"
    if isinstance(value, list) and all(re.fullmatch(pattern, str(each)) for each in value):
        return value
    raise InvalidArgument(f"{name} must be a list of http:// or https:// URLs, with no password")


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


def _paths(name: str, value: object) -> list[Path]:
    return [_path(name, each) for each in checks.items(name, value, 16)]


def _store_url(name: str, value: object) -> str:
    return canonical_url(name, checks.text(name, value))


def _image_name(name: str, value: object) -> str:
    return canonical_name(checks.text(name, value))


@dataclass(frozen=True)
class Config:
    """The daemon's settings. Each field is a key of the file; see `docs/configuration.md`."""

    state_dir: Annotated[Path, _path] = Path("/var/lib/dsec")
    socket: Annotated[Path, _path] = Path(wire.DEFAULT_SOCKET)
    docker_socket: Annotated[Path | None, _path] = None
    docker_idle_limit_s: Annotated[float | None, checks.seconds] = None
    store: Annotated[str | None, _store_url] = None
    store_patience_s: Annotated[float, Check(checks.number, 0.1, 3600)] = 60
    lazy_load: Annotated[bool | None, checks.flag] = None
    cache_dir: Annotated[Path | None, _path] = None
    cache_mb: Annotated[int | None, _POSITIVE] = None
    unmount_after_s: Annotated[float, Check(checks.number, 0, checks.MAX_SECONDS)] = 60
    group: Annotated[int | None, _group] = None
    log_level: Annotated[str, Check(checks.choice, ("debug", "info", "warning", "error"))] = "info"
    shards: Annotated[int | None, Check(checks.integer, 1, MAX_SHARDS)] = None
    ready_made: Annotated[bool, checks.flag] = True
    max_sandboxes: Annotated[int, Check(checks.integer, 1, id_ranges.RANGES)] = 8000
    grader_places: Annotated[int, Check(checks.integer, 0, 256)] = 32
    max_connections: Annotated[int, Check(checks.integer, 1, 1 << 20)] = 4096
    stop_sandboxes_on_exit: Annotated[bool, checks.flag] = False
    disk_reserve_mb: Annotated[int | None, _POSITIVE] = None
    memory_mb: Annotated[int | None, Check(checks.integer, 64, 1 << 30)] = None
    swap_mb: Annotated[int | None, _POSITIVE] = None
    prefetch_on_resume: Annotated[bool, checks.flag] = True
    ksm: Annotated[bool, checks.flag] = False
    narrow_cpus: Annotated[bool, checks.flag] = False
    most_stalled_share: Annotated[float, Check(checks.number, 0.01, 1)] = 0.5
    log_trajectories: Annotated[bool, checks.flag] = True
    log_quota_mb: Annotated[int, _POSITIVE] = 1024
    log_total_mb: Annotated[int | None, _POSITIVE] = None
    log_retention_s: Annotated[float, checks.seconds] = 7 * 86400
    kept_disks_mb: Annotated[int | None, _POSITIVE] = None
    replay_patience_s: Annotated[float, checks.seconds] = 5
    parent_cgroup: Annotated[Path | None, _path] = None
    metrics_address: Annotated[tuple[str, int] | None, checks.host_and_port] = None
    metrics_cert_file: Annotated[str | None, checks.text] = None
    metrics_key_file: Annotated[str | None, checks.text] = None
    first_id: Annotated[int, _first_id] = 1 << 30
    registries: Annotated[list[str] | None, _hosts] = None
    insecure_registries: Annotated[list[str], _hosts] = field(default_factory=list)
    registry_mirrors: Annotated[list[str] | None, _mirror_urls] = None
    registry_auth_file: Annotated[Path | None, _path] = None
    registry_patience_s: Annotated[float, Check(checks.number, 0, 86400)] = 600
    import_concurrency: Annotated[int, Check(checks.integer, 1, 64)] = 3
    max_image_mb: Annotated[int, Check(checks.integer, 1, 1 << 24)] = 64 << 10
    max_image_files: Annotated[int, _POSITIVE] = 5_000_000
    fncall_slots: Annotated[int | None, Check(checks.integer, 1, 1024)] = None
    fncall_idle_s: Annotated[float, checks.seconds] = 60
    gpu_shares: Annotated[int, Check(checks.integer, 1, 1024)] = 8
    cdi_dirs: Annotated[Sequence[Path], _paths] = (Path("/etc/cdi"), Path("/var/run/cdi"))
    vm_kernel: Annotated[str, _image_name] = canonical_name("dsec-kernel")
    vm_templates: Annotated[bool, checks.flag] = True
    vm_balloon: Annotated[bool, checks.flag] = True
    vm_reclaim_after_s: Annotated[float, Check(checks.number, 0.1, 86400)] = 120
    cluster: Annotated[Path | None, _path] = None
    labels: Annotated[dict[str, str], checks.labels] = field(default_factory=dict)
    languages: Annotated[dict[str, Language], checked_languages] = field(default_factory=dict)
    run_code: Annotated[RunCodeSettings | None, checked_run_code] = None
    services: Annotated[dict[str, dict[str, Any]], checked_services] = field(default_factory=dict)
    package_cache_mb: Annotated[int, Check(checks.integer, 0, 1 << 20)] = 512
    proxy: Annotated[str | None, proxies.checked] = field(default=None, repr=False)
    no_proxy: Annotated[list[str] | None, proxies.checked_exceptions] = None
    proxy_resolves_names: Annotated[bool, checks.flag] = False

    @property
    def shard_count(self) -> int:
        by_cores = len(os.sched_getaffinity(0)) // _CORES_PER_SHARD
        return self.shards or max(1, min(by_cores, _MOST_SHARDS_BY_DEFAULT))

    @property
    def has_own_store(self) -> bool:
        directory = directory_of(self.store or "")
        return directory is not None and directory.resolve() == self.state_dir.resolve() / "store"


def with_storage(config: Config, store: str | None) -> Config:
    """Decide where the store and the cache are. `store` is the option `--store`, if given."""
    if store is not None:
        store = canonical_url("--store", store if "://" in store else os.path.abspath(store))
    state = config.state_dir.resolve()
    store = store or config.store or f"file://{state}/store"
    cache = (config.cache_dir or state / "cache").resolve()
    directory = directory_of(store)
    for name, path in (("store", directory.resolve() if directory else None), ("cache", cache)):
        if path and path != state / name and path.is_relative_to(state):
            raise InvalidArgument(
                f"within the state directory, the {name} can only be {state / name}"
            )
    config = replace(config, store=store, cache_dir=cache)
    lazy = not config.has_own_store if config.lazy_load is None else config.lazy_load
    return replace(config, lazy_load=lazy)


def parse(data: bytes) -> Config:
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        document = tomllib.loads(data.decode("utf-16" if wide else "utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(f"it is not valid TOML in UTF-8: {error}") from None
    decoder = decoder_of(Config)
    for key in document:
        if key not in decoder.known:
            close = difflib.get_close_matches(key.lower(), decoder.names, 1)
            keys = ", ".join(decoder.names)
            hint = f"did you mean {close[0]!r}?" if close else f"the keys are {keys}"
            raise InvalidArgument(f"unknown key {key!r}; {hint}")
    config = Config(**decoder.check(document))
    if config.metrics_address:
        host = config.metrics_address[0]
        certificates.check_settings(
            "metrics_", host, config.metrics_cert_file, config.metrics_key_file
        )
    return config


def load(path: Path | None) -> Config:
    """Read `path`, else $DSEC_CONFIG, else the default file if there is one."""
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
