"""Runs `uv pip install` with the host's settings for pip, which uv does not read by itself."""

import ast
import os
import subprocess
import sys

_OPTIONS = ("index-url", "extra-index-url", "find-links")

listing = subprocess.check_output([sys.executable, "-m", "pip", "config", "list"], text=True)
settings = {}
for line in listing.splitlines():
    name, _, value = line.partition("=")
    section, _, option = name.rpartition(".")
    if option in _OPTIONS and (section == ":env:" or option not in settings):
        settings[option] = ast.literal_eval(value).split()

command = [
    "uv",
    "pip",
    "install",
    "--quiet",
    "--system-certs",
    "--index-strategy=unsafe-best-match",
]
for option, values in settings.items():
    # pip passes over a directory that is missing.
    usable = [
        x for x in values if os.path.exists(x.removeprefix("file://")) or x.startswith("http")
    ]
    command += [f"--{option}={each}" for each in usable]
os.execvp("uv", [*command, *sys.argv[1:]])
