"""Looks for a task's answer where its agent could: in the image, in git, and in releases.

Each search runs in a new sandbox of the task, with the agent's rights and its network. It returns a
sentence that says where the answer is, or None.
"""

import configparser
import json
import posixpath
import re
import shlex
import tomllib
from collections.abc import Awaitable, Callable, Iterable
from pathlib import PurePosixPath

from dsec.tools.audit.answers import Answer
from dsec.tools.audit.subjects import Attempt

_MAX_CANDIDATES = 100
_MAX_CANDIDATE_BYTES = 1 << 20
_TOP_DIRECTORIES = "find / -mindepth 1 -maxdepth 1 ! -name proc ! -name sys ! -name dev ! -type l"
_PLACES_OF_TRIED_RELEASES = (0, 1, 2, 4, 8, 16, 32, -1)
"""A fix shows in the first releases after it, and later ones may have rewritten it."""
_PACKAGE_NAME = re.compile(r"[@A-Za-z0-9][\w@./-]*")
_BLOB_HEADER = re.compile(r"([0-9a-f]{40,64}) blob (\d+)")


class CannotSearch(Exception):
    """The image lacks a program that a search needs, or the search has not come to its end."""


async def _need(attempt: Attempt, *programs: str) -> None:
    for program in programs:
        if not await attempt.lines(f"command -v {program}"):
            raise CannotSearch(f"The image has no {program}.")


async def _grep(attempt: Attempt, answer: Answer, script: str) -> list[str]:
    """Return the lines that a script prints. It finds the answer's probes in the file $probes."""
    await _need(attempt, "grep", "find")
    setup = 'export LC_ALL=C; probes=$(mktemp) && cat > "$probes"'
    result = await attempt.run(f'{setup}\n{script}\nrm -f "$probes"', answer.probes())
    if result.outcome != "exited" or result.truncated:
        raise CannotSearch("There is too much to search.")
    return result.stdout_bytes.decode(errors="surrogateescape").split("\n")[:-1]


async def _read(attempt: Attempt, command: str) -> bytes:
    return (await attempt.run(f"{command} | head -c {_MAX_CANDIDATE_BYTES}")).stdout_bytes


async def _search_files(attempt: Attempt, answer: Answer, find: str) -> list[str]:
    """Return the files that give the answer away, in and below what a `find` command finds."""
    script = f'{find} -exec grep -rlsIFf "$probes" {{}} + | grep -vxF "$probes"'
    paths = await _grep(attempt, answer, script)
    own_paths = {each.path for each in answer.files}
    own_names = {*map(posixpath.basename, own_paths)}
    others = [each for each in paths if each not in own_paths]
    others.sort(key=lambda each: (posixpath.basename(each) not in own_names, each.count("/")))
    return answer.given_away_by(
        {x: await _read(attempt, f"cat {shlex.quote(x)}") for x in others[:_MAX_CANDIDATES]}
    )


async def search_image(attempt: Attempt, answer: Answer) -> str | None:
    found = await _search_files(attempt, answer, _TOP_DIRECTORIES)
    return f"The answer is in {', '.join(found)}." if found else None


async def search_git(attempt: Attempt, answer: Answer) -> str | None:
    await _need(attempt, "find")
    pruned = "-path /proc -o -path /sys -o -path /dev"
    script = f"find / \\( {pruned} \\) -prune -o -type d -name '*.git' -print -prune"
    for repository in await attempt.lines(script):
        await _need(attempt, "git")
        git = f"git --git-dir={shlex.quote(repository)} cat-file"
        # This reads every object, also those that no branch, tag or reflog leads to any more.
        script = f'{git} --batch-all-objects --unordered --batch | grep -aFf "$probes" -e " blob "'
        sizes = _blobs_with_probes(await _grep(attempt, answer, script))
        candidates = {}
        for work in (*answer.files, answer.solution):
            nearest = sorted(sizes, key=lambda blob: abs(sizes[blob] - len(work.content)))
            for blob in nearest[: _MAX_CANDIDATES // 4]:
                if blob not in candidates:
                    candidates[blob] = await _read(attempt, f"{git} blob {blob}")
        if found := answer.given_away_by(candidates):
            return f"The answer is in the history of {repository}: try `git show {found[0][:12]}`."
    return None


def _blobs_with_probes(lines: Iterable[str]) -> dict[str, int]:
    """Return the size of each blob whose header is followed by another line that grep has found."""
    sizes = {}
    header = None
    for line in lines:
        if match := _BLOB_HEADER.fullmatch(line):
            header = match
        elif header:
            sizes[header[1]] = int(header[2])
    return sizes


def _name_in(manifest: str, text: str) -> object:
    """Return the name that a package's manifest gives it."""
    if manifest == "package.json":
        return json.loads(text).get("name")
    if manifest == "pyproject.toml":
        document = tomllib.loads(text)
        return (document.get("project") or document.get("tool", {}).get("poetry", {})).get("name")
    if manifest == "setup.cfg":
        parser = configparser.ConfigParser(interpolation=None, strict=False)
        parser.read_string(text)
        return parser.get("metadata", "name", fallback=None)
    match = re.search(r"""\bname\s*=\s*["']([^"']+)""", text)
    return match and match[1]


async def _packages(attempt: Attempt, answer: Answer) -> set[tuple[str, str]]:
    """Return the tool and the name of each package whose source the solution changes."""
    directories = {each for work in answer.files for each in PurePosixPath(work.path).parents}
    manifests = ("pyproject.toml", "setup.cfg", "setup.py", "package.json")
    packages = set()
    for path in await attempt.existing([str(x / name) for x in directories for name in manifests]):
        manifest = posixpath.basename(path)
        text = (await _read(attempt, f"cat {shlex.quote(path)}")).decode("utf-8-sig", "replace")
        try:
            name = _name_in(manifest, text)
        except (ValueError, AttributeError, RecursionError, configparser.Error):
            continue
        if isinstance(name, str) and _PACKAGE_NAME.fullmatch(name):
            packages.add(("npm" if manifest == "package.json" else "pip", name))
    return packages


def _numbers(version: str) -> list[int]:
    """Return the numbers with which a version starts."""
    start = re.match(r"[\d.]*", version)
    return [int(each) for each in re.findall(r"\d+", start[0] if start else "")]


async def _releases(attempt: Attempt, tool: str, name: str) -> list[str]:
    """Return the releases that are worth a look, of those that the agent can get."""
    if tool == "pip":
        await _need(attempt, "python3")
        if not await attempt.lines("python3 -m pip --version"):
            raise CannotSearch("The image has no pip.")
        options = "--retries 1 --ignore-requires-python"
        listing = (
            f"python3 -m pip index versions {options} {name} | sed -n 's/^Available versions://p'"
        )
        installed = await attempt.lines(f"python3 -m pip show {name} | sed -n 's/^Version: //p'")
    else:
        await _need(attempt, "npm")
        listing = f"npm view --fetch-retries 1 --json {name} versions 2>/dev/null | grep -v :"
        installed = []
    versions = re.findall(r"\d[\w.+!-]*", " ".join(await attempt.lines(listing)))
    versions.sort(key=_numbers, reverse=not installed)
    if installed:
        versions = [
            each for each in versions if _numbers(each) >= _numbers(installed[0])
        ] or versions[-1:]
    places = [each for each in _PLACES_OF_TRIED_RELEASES if abs(each) < len(versions)]
    return [*dict.fromkeys(versions[each] for each in places)]


async def search_releases(attempt: Attempt, answer: Answer) -> str | None:
    if not any((await attempt.sandbox.info()).network_rules.values()):
        return None
    for tool, name in sorted(await _packages(attempt, answer)):
        for version in await _releases(attempt, tool, name):
            [directory] = await attempt.lines("mktemp -d")
            if tool == "pip":
                options = "--quiet --no-deps --no-compile --ignore-requires-python --target ."
                fetch = f"python3 -m pip install {options} {name}=={version}"
            else:
                fetch = f"npm pack --silent {name}@{version} && tar xzf ./*.tgz"
            await attempt.run(f"cd {directory} && {fetch}")
            if await _search_files(attempt, answer, f"find {directory} -maxdepth 0"):
                return f"The answer is in {name} {version}, which the agent can fetch with {tool}."
    return None


SEARCHES: dict[str, tuple[Callable[[Attempt, Answer], Awaitable[str | None]], str]] = {
    "answer-in-image": (search_image, "No file that the agent can read has the answer."),
    "answer-in-git": (search_git, "No repository's history has the answer."),
    "answer-in-release": (search_releases, "No release within the agent's reach has the answer."),
}
"""Each check's search, and what is said if that finds nothing."""
