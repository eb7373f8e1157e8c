"""Opens the node's small SQLite files. A damaged one is set aside, so that the node can start."""

import sqlite3
from pathlib import Path

from dsec.dsecd.common.versions import check_version


def _open(path: Path, version: int, schema: str) -> sqlite3.Connection:
    database = sqlite3.connect(path)
    try:
        database.executescript(
            "PRAGMA locking_mode = EXCLUSIVE; PRAGMA synchronous = OFF; PRAGMA journal_mode = WAL;"
        )
        (found,) = database.execute("PRAGMA user_version").fetchone()
        check_version(path, found=found, supported=version)
        if not found:
            database.executescript(f"BEGIN; {schema}; PRAGMA user_version = {version}; COMMIT;")
    except BaseException:
        database.close()
        raise
    return database


def open_database(path: Path, version: int, schema: str) -> sqlite3.Connection:
    """Open the file, or make it with that schema.

    Writes are not synced. They survive the daemon's death, and a file that a crash of the host has
    damaged is set aside.
    """
    try:
        return _open(path, version, schema)
    except sqlite3.OperationalError:
        raise
    except sqlite3.DatabaseError:
        path.rename(path.with_suffix(".damaged"))
        path.with_name(f"{path.name}-wal").unlink(missing_ok=True)
        return _open(path, version, schema)
