"""Looks for a task's answer where its agent could: in the image, in git, and in releases.

Each search runs in a new sandbox of the task, with the agent's rights and its network. It yields
each place that has some of the answer.
"""

import configparser
import json
import posixpath
import re
import secrets
import shlex
import tomllib
from collections.abc import AsyncGenerator, Callable, Iterable
from dataclasses import dataclass
from pathlib import PurePosixPath

from dsec.tools.audit.answers import Answer, Copies
from dsec.tools.audit.subjects import Attempt, CannotCheck

_MAX_CANDIDATES = 100
_MAX_CANDIDATE_BYTES = 1 << 20
_TOP_DIRECTORIES = "find / -mindepth 1 -maxdepth 1 ! -name proc ! -name sys ! -name dev ! -type l"
_PLACES_OF_TRIED_RELEASES = (0, 1, 2, 4, 8, 16, 32, -1)
"""A fix shows in the first releases after it, and later ones may have rewritten it."""
_PACKAGE_NAME = re.compile(r"[@A-Za-z0-9][\w@./-]*")
_BLOB_HEADER = re.compile(r"([0-9a-f]{40,64}) blob (\d+)")
_PIP_INSTALL = "python3 -m pip install --retries 1 --no-deps --no-compile --ignore-requires-python"
_FAILED = "the search has failed"
_MANIFESTS = ("pyproject.toml", "setup.cfg", "setup.py", "package.json")
_MANIFESTS_OF_OTHER_TOOLS = ("go.mod", "Cargo.toml", "pom.xml", "build.gradle", "Gemfile")


@dataclass(frozen=True)
class Leak:
    """A place where an agent can read some of the answer."""

    place: str
    is_most: bool


Search = AsyncGenerator[Leak, None]


async def _need(attempt: Attempt, *programs: str) -> None:
    for program in programs:
        if not await attempt.lines(f"command -v {program}"):
            raise CannotCheck(f"The image has no {program}.")


async def _grep(attempt: Attempt, answer: Answer, script: str) -> list[str]:
    """Return the lines that a script prints. It finds the answer's probes in the file $probes."""
    await _need(attempt, "grep", "find")
    setup = (
        f"""export LC_ALL=C; probes=$(mktemp) && cat > "$probes" || {{ echo {_FAILED}; exit; }}"""
    )
    lines = await attempt.lines(f'{setup}\n{script}\nrm -f "$probes"', answer.probes())
    if lines[-1:] == [_FAILED]:
        raise CannotCheck("A program of the image has failed in the search.")
    return lines


async def _read(attempt: Attempt, command: str) -> bytes:
    return (await attempt.run(f"{command} | head -c {_MAX_CANDIDATE_BYTES}")).stdout_bytes


async def _search_files(attempt: Attempt, answer: Answer, find: str) -> Copies | None:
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


async def search_image(attempt: Attempt, answer: Answer) -> Search:
    if found := await _search_files(attempt, answer, _TOP_DIRECTORIES):
        yield Leak(", ".join(found.names), found.is_most)


async def search_git(attempt: Attempt, answer: Answer) -> Search:
    await _need(attempt, "find")
    pruned = "-path /proc -o -path /sys -o -path /dev"
    script = f"find / \\( {pruned} \\) -prune -o -type d -path '*.git/objects' -print -prune"
    for repository in map(posixpath.dirname, await attempt.lines(script)):
        await _need(attempt, "git")
        git = f"git --git-dir={shlex.quote(repository)} cat-file"
        # This reads every object, also those that no branch, tag or reflog leads to any more.
        objects = f"{{ {git} --batch-all-objects --unordered --batch || echo {_FAILED}; }}"
        script = f'''{objects} | grep -aFf "$probes" -e " blob " -e "{_FAILED}"'''
        sizes = _blobs_with_probes(await _grep(attempt, answer, script))
        candidates = {}
        for work in (*answer.files, answer.solution):
            nearest = sorted(sizes, key=lambda blob: abs(sizes[blob] - len(work.content)))
            for blob in nearest[: _MAX_CANDIDATES // 4]:
                if blob not in candidates:
                    candidates[blob] = await _read(attempt, f"{git} blob {blob}")
        if found := answer.given_away_by(candidates):
            place = f"the history of {repository}: try `git show {found.names[0][:12]}`"
            yield Leak(place, found.is_most)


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
    packages = set()
    for path in await attempt.existing([str(x / y) for x in directories for y in _MANIFESTS]):
        manifest = posixpath.basename(path)
        text = (await _read(attempt, f"cat {shlex.quote(path)}")).decode("utf-8-sig", "replace")
        try:
            name = _name_in(manifest, text)
        except (ValueError, AttributeError, RecursionError, configparser.Error):
            continue
        if isinstance(name, str) and _PACKAGE_NAME.fullmatch(name):
            packages.add(("npm" if manifest == "package.json" else "pip", name))
    if not packages:
        names = ("setup.py", *_MANIFESTS_OF_OTHER_TOOLS)
        if found := await attempt.existing([str(x / y) for x in directories for y in names]):
            raise CannotCheck(f"The audit cannot look up the releases that belong to {found[0]}.")
    return packages


def _numbers(version: str) -> list[int]:
    """Return the numbers with which a version starts."""
    start = re.match(r"[\d.]*", version)
    return [int(each) for each in re.findall(r"\d+", start[0] if start else "")]


async def _releases(attempt: Attempt, tool: str, name: str) -> list[str]:
    """Return the releases that are worth a look, of those that the agent can get."""
    if tool == "pip":
        await _need(attempt, "python3")
        # Every version of pip lists the releases when it is asked for one that does not exist.
        said = await attempt.lines(f"{_PIP_INSTALL} --target /tmp/audit {name}==99999999 2>&1")
        if not (match := re.search(r"\(from versions:(.*)\)", "\n".join(said))):
            raise CannotCheck(f"The image's pip could not list the releases of {name}.")
        listing = match[1]
        installed = await attempt.lines(f"python3 -m pip show {name} | sed -n 's/^Version: //p'")
    else:
        await _need(attempt, "npm")
        view = f"npm view --fetch-retries 1 --json {name} versions 2>/dev/null | grep -v :"
        listing = " ".join(await attempt.lines(view))
        installed = []
    versions = re.findall(r"\d[\w.+!-]*", listing)
    versions.sort(key=_numbers, reverse=not installed)
    if installed:
        versions = [
            each for each in versions if _numbers(each) >= _numbers(installed[0])
        ] or versions[-1:]
    places = [each for each in _PLACES_OF_TRIED_RELEASES if -len(versions) <= each < len(versions)]
    return [*dict.fromkeys(versions[each] for each in places)]


async def search_releases(attempt: Attempt, answer: Answer) -> Search:
    if not any((await attempt.sandbox.info()).network_rules.values()):
        return
    unread = []
    for tool, name in sorted(await _packages(attempt, answer)):
        for version in await _releases(attempt, tool, name):
            directory = f"/tmp/audit-{secrets.token_hex(8)}"
            if tool == "pip":
                fetch = f"{_PIP_INSTALL} --quiet --target . {name}=={version}"
            else:
                fetch = f"npm pack --silent {name}@{version} && tar xzf ./*.tgz"
            if (await attempt.run(f"mkdir {directory} && cd {directory} && {fetch}")).exit_code:
                unread.append(f"{name} {version}")
            elif found := await _search_files(attempt, answer, f"find {directory} -maxdepth 0"):
                yield Leak(
                    f"{name} {version}, which the agent can fetch with {tool}", found.is_most
                )
    if unread:
        raise CannotCheck(f"The agent can see {', '.join(unread)}, but it could not be unpacked.")


SEARCHES: dict[str, tuple[Callable[[Attempt, Answer], Search], str]] = {
    "answer-in-image": (search_image, "No file that the agent can read has the answer."),
    "answer-in-git": (search_git, "No repository's history has the answer."),
    "answer-in-release": (search_releases, "No release within the agent's reach has the answer."),
}
"""Each check's search, and what is said if that finds nothing."""
