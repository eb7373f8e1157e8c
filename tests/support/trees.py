"""Describes and writes trees of files, so that tests can compare a copy with its original."""

import json

_DESCRIBE = """
import hashlib, json, os, stat, sys
found, names = {}, {}
for top in sys.argv[1:]:
    for directory, directories, files in os.walk(top):
        for path in [directory, *(os.path.join(directory, name) for name in directories + files)]:
            info = os.lstat(path)
            facts = found[path] = [oct(info.st_mode), info.st_uid, info.st_gid, info.st_mtime_ns]
            listed = os.listxattr(path, follow_symlinks=False)
            facts.append({name: os.getxattr(path, name).hex() for name in listed})
            if stat.S_ISDIR(info.st_mode):
                continue
            if stat.S_ISLNK(info.st_mode):
                facts.append(os.readlink(path))
            elif stat.S_ISREG(info.st_mode):
                facts.append(hashlib.file_digest(open(path, "rb"), "md5").hexdigest())
            (others := names.setdefault((info.st_dev, info.st_ino), [])).append(path)
            others.sort()
            facts += [info.st_nlink, others]
print(json.dumps(found))
"""


def tree_of(sandbox, *tops):
    """Return all that a copy has to keep of each path under `tops` in a sandbox.

    That is its mode, owner, modification time, extended attributes, content and hard links.
    """
    result = sandbox.exec(["python3", "-IBSc", _DESCRIBE, *tops], cwd="/", user="root")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def shell(sandbox, text):
    """Run shell text under `set -e`, assert that it succeeds, and return its output."""
    result = sandbox.run_shell(f"set -e\n{text}")
    assert result.exit_code == 0, result.stderr
    return result.stdout


def write_files(directory, files):
    """Write each text in `files` to its relative path under `directory`, and return that."""
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)
    return directory
