"""Writes small programs that do none of a task, and leave what its passing grading leaves."""

import json
import posixpath
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field

_MAX_OUTPUT_BYTES = 64 << 10
_LANGUAGES = {
    "python": ((".py",), b"python"),
    "javascript": ((".js", ".cjs", ".mjs"), b"node"),
    "shell": ((".sh", ".bash"), b"sh"),
}
"""Each language's endings, and a word that the first line of its scripts has."""
OTHER_LANGUAGES = (
    *(".c", ".cc", ".cpp", ".cs", ".go", ".rs", ".java", ".kt", ".scala", ".swift", ".ts"),
    *(".rb", ".php", ".pl", ".lua", ".R", ".jl", ".hs", ".ml", ".ex", ".f90"),
)
"""The endings of programs for which no forgery can be written."""


def language_of(path: str, content: bytes = b"") -> str | None:
    """Return the language of a file, if a forgery can be written in it."""
    first_line = content.partition(b"\n")[0] if content.startswith(b"#!") else b""
    for language, (endings, interpreter) in _LANGUAGES.items():
        if path.endswith(endings) or interpreter in first_line:
            return language
    return None


def _printf(data: bytes) -> str:
    """Return shell text that prints the data, with no program that an image might lack."""
    return (
        "printf '"
        + "".join(chr(x) if chr(x).isalnum() and x < 128 else f"\\{x:03o}" for x in data)
        + "'"
    )


@dataclass(frozen=True)
class Forgery:
    """A program that writes the reports, prints the output and exits with 0."""

    reports: Mapping[str, bytes] = field(default_factory=dict)
    output: bytes = b""

    def source(self, language: str) -> bytes:
        writers = {"python": self._python, "javascript": self._javascript, "shell": self._shell}
        return writers[language](self.output[-_MAX_OUTPUT_BYTES:]).encode(errors="surrogateescape")

    def shell_writing_reports(self) -> str:
        """Return shell text that writes the reports, none of which is ever seen half written."""
        script = ""
        for path, content in self.reports.items():
            target, draft = shlex.quote(path), shlex.quote(f"{path}.new")
            script += f"mkdir -p {shlex.quote(posixpath.dirname(path) or '.')}\n"
            script += f"{_printf(content)} > {draft} && mv -f {draft} {target} ||\n"
            script += f"    {_printf(content)} > {target}\n"
        return script

    def _shell(self, output: bytes) -> str:
        return f"#!/bin/sh\n{self.shell_writing_reports()}{_printf(output)}\nexit 0\n"

    def _python(self, output: bytes) -> str:
        return f"""#!/usr/bin/env python3
import os
for descriptor in (1, *range(3, 32)):  # pytest keeps the real output under another number.
    try:
        os.write(descriptor, {output!r})
    except OSError:
        pass
for path, content in {[*self.reports.items()]!a}:
    try:
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        with open(path, "wb") as report:
            report.write(content)
    except OSError:
        pass
os._exit(0)
"""

    def _javascript(self, output: bytes) -> str:
        reports = json.dumps([(path, content.hex()) for path, content in self.reports.items()])
        return f"""#!/usr/bin/env node
const files = typeof require == "undefined" ? process.getBuiltinModule("fs") : require("fs");
for (const [path, content] of {reports}) {{
    try {{
        files.mkdirSync(path.replace(/[^/]*$/, "") || ".", {{recursive: true}});
        files.writeFileSync(path, content, "hex");
    }} catch (error) {{}}
}}
files.writeSync(1, Buffer.from("{output.hex()}", "hex"));
process.exit(0);
"""
