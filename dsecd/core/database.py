"""Opens a small SQLite file of the node's, whose content is worth less than the node's start."""

import sqlite3
from pathlib import Path

from libdsec.errors import Unsupported


def _open(path: Path, version: int, schema: str) -> sqlite3.Connection:
    database = sqlite3.connect(path)
    try:
        database.executescript(
            "PRAGMA locking_mode = EXCLUSIVE; PRAGMA synchronous = OFF; PRAGMA journal_mode = WAL;"
        )
        if (found := database.execute("PRAGMA user_version").fetchone()[0]) > version:
            raise Unsupported(f"{path} was written by a newer release; upgrade DSec")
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
