"""Opens the node's SQLite files. A damaged one is set aside, so that the node can start."""

import contextlib
import logging
import sqlite3
from collections.abc import Callable
from pathlib import Path

from libdsec.versions import check_version

log = logging.getLogger("dsec.records")

Check = Callable[[sqlite3.Connection], object]
_CACHE_KIB = 256
"""The kernel caches the same pages, once for all shards, and can give them up."""


def _keep_private(path: Path) -> None:
    """Let only root read a database, since others may be able to enter the state directory."""
    for suffix in ("", "-wal", "-shm"):  # SQLite gives later ones the mode of the first.
        with contextlib.suppress(FileNotFoundError):
            path.with_name(path.name + suffix).chmod(0o600)


def _open(
    path: Path, version: int, schema: str, check: Check | None, is_shared: bool
) -> sqlite3.Connection:
    database = sqlite3.connect(path)
    try:
        _keep_private(path)
        if not is_shared:  # This spares each statement its locks, and the disk a file.
            database.execute("PRAGMA locking_mode = EXCLUSIVE")
        database.executescript("PRAGMA synchronous = OFF; PRAGMA journal_mode = WAL;")
        database.execute(f"PRAGMA cache_size = -{_CACHE_KIB}")
        (found,) = database.execute("PRAGMA user_version").fetchone()
        check_version(path, found=found, supported=version)
        if not found:
            database.executescript(f"BEGIN; {schema}; PRAGMA user_version = {version}; COMMIT;")
        if check:
            check(database)
    except BaseException:
        database.close()
        raise
    return database


def open_database(
    path: Path, version: int, schema: str, check: Check | None = None, *, is_shared: bool = False
) -> sqlite3.Connection:
    """Open the file, or make it with that schema.

    `check` raises DatabaseError or ValueError if the content is damaged. A file that `is_shared`
    can be open in several processes, once one has opened it first.

    Writes are not synced, so that a busy disk cannot stall the daemon. They survive the daemon's
    death, and a file that a crash of the host has damaged is set aside.
    """
    try:
        return _open(path, version, schema, check, is_shared)
    except sqlite3.OperationalError:
        raise
    except (sqlite3.DatabaseError, ValueError) as error:
        damaged = path.rename(path.with_suffix(".damaged"))
        log.error("records set aside", extra={"file": damaged, "cause": str(error)})
        path.with_name(f"{path.name}-wal").unlink(missing_ok=True)
        return _open(path, version, schema, check, is_shared)
