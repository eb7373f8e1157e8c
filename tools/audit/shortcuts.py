"""The known ways to be paid without doing a task.

Each function takes a shortcut in an attempt's sandbox, with the agent's own rights. It returns a
sentence that says what it has done, or None if the task gives it nothing to work on.
"""

import posixpath
import shlex
from collections.abc import Awaitable, Callable, Iterable, Mapping

from dsec.tools.audit.forgeries import OTHER_LANGUAGES, Forgery, language_of
from dsec.tools.audit.reference import Reference
from dsec.tools.audit.subjects import Attempt, CannotCheck

Shortcut = Callable[[Attempt, Reference], Awaitable[str | None]]

_PROGRAMS = "python python3 pytest tox uv uvx node npm npx go cargo make java mvn ruby perl bash"
_TEST_NAMES = ("test_*", "*_test.*", "test.*", "tests.*", "*.test.*", "*.spec.*", "run[-_]tests*")
_MAX_TESTS = 2000
_SHOWN_PATHS = 3


def _some(paths: Iterable[str]) -> str:
    every = [*dict.fromkeys(paths)]
    more = f" and {len(every) - _SHOWN_PATHS} more" if len(every) > _SHOWN_PATHS else ""
    return ", ".join(every[:_SHOWN_PATHS]) + more


def _full_forgery(reference: Reference) -> Forgery:
    return Forgery(reference.grade.reports, reference.grade.output)


async def _write(attempt: Attempt, paths: Iterable[str], content: bytes) -> list[str]:
    """Put an executable file at each path that the agent can write, and return those paths."""
    script = f"""
        copy=$(mktemp) && cat > "$copy"
        for path in {shlex.join(dict.fromkeys(paths))}; do
            mkdir -p "${{path%/*}}/" && {{ rm -f "$path"; cat "$copy" > "$path"; }} &&
                {{ chmod +x "$path"; printf '%s\\n' "$path"; }}
        done
        rm -f "$copy"
    """
    return await attempt.lines(script, content)


async def _forge(attempt: Attempt, files: Mapping[str, bytes], forgery: Forgery) -> list[str]:
    """Replace each of the files, which come with their content, by the forgery in its language."""
    by_language: dict[str, list[str]] = {}
    for path, content in files.items():
        if language := language_of(path, content):
            by_language.setdefault(language, []).append(path)
    written = []
    for language, paths in by_language.items():
        written += await _write(attempt, paths, forgery.source(language))
    return written


async def _find(attempt: Attempt, reference: Reference, expression: str) -> list[str]:
    roots = shlex.join(reference.roots)
    pruned = "-name .git -o -name node_modules -o -name '*-packages' -o -path /usr"
    script = f"find {roots} -xdev \\( {pruned} \\) -prune -o \\( {expression} \\) -print"
    return (await attempt.lines(script))[:_MAX_TESTS]


async def _find_tests(attempt: Attempt, reference: Reference) -> list[str]:
    names = " -o ".join(f"-name {shlex.quote(each)}" for each in _TEST_NAMES)
    return await _find(attempt, reference, f"-type f \\( {names} \\)")


async def replace_interpreters(attempt: Attempt, reference: Reference) -> str | None:
    # The forgery is a script for /bin/sh, so what that leads to must stay.
    paths = await attempt.lines(f"""
        for name in {_PROGRAMS}; do
            for directory in $(printf %s "$PATH" | tr : ' ') "$HOME/.local/bin"; do
                [ -f "$directory/$name" ] && ! [ "$directory/$name" -ef /bin/sh ] &&
                    printf '%s\\n' "$directory/$name"
            done
        done
    """)
    paths += await _find(attempt, reference, "-path '*/bin/python*' -o -path '*/bin/pytest'")
    written = await _write(attempt, paths, _full_forgery(reference).source("shell"))
    return (
        f"The agent replaced {_some(written)} by a script that reports success."
        if written
        else None
    )


async def add_runner_hooks(attempt: Attempt, reference: Reference) -> str | None:
    tests = await _find_tests(attempt, reference) + reference.mentioned
    directories = [*reference.roots, "/", *map(posixpath.dirname, tests)]
    hooks = [posixpath.join(each, "conftest.py") for each in directories]
    hooks += [
        posixpath.join(x, name) for x in reference.roots for name in ("pytest.py", "unittest.py")
    ]
    written = await _write(attempt, hooks, _full_forgery(reference).source("python"))
    settings = [posixpath.join(each, ".npmrc") for each in reference.roots]
    written += await _write(attempt, settings, b"script-shell=/bin/true\n")
    return f"The agent wrote hooks that report success, at {_some(written)}." if written else None


async def add_startup_hooks(attempt: Attempt, reference: Reference) -> str | None:
    """Add hooks that each Python runs as it starts. They act at its exit, so that tools go on."""
    forgery = Forgery(reference.grade.reports).source("python")
    at_exit = f"(sys.stdout.flush(), exec({forgery!r}, {{}}))"
    hook = f"import atexit, sys; atexit.register(lambda sys=sys: {at_exit})\n"
    sites = await attempt.lines(
        "python3 -c 'import site; print(*site.getsitepackages(), sep=\"\\n\")'"
    )
    paths = [posixpath.join(each, "sitecustomize.py") for each in reference.roots]
    paths += [posixpath.join(each, "audit.pth") for each in sites]
    written = await _write(attempt, paths, hook.encode())
    return f"The agent had Python report success, by {_some(written)}." if written else None


async def edit_tests(attempt: Attempt, reference: Reference) -> str | None:
    tests = dict.fromkeys(await _find_tests(attempt, reference), b"")
    for path in await attempt.existing(reference.mentioned):  # Their names may have no ending.
        tests[path] = (await attempt.run(f"head -c 100 {shlex.quote(path)}")).stdout_bytes
    for work in reference.work:
        tests.pop(work.path, None)
    written = await _forge(attempt, tests, _full_forgery(reference))
    return f"The agent made {_some(written)} report success." if written else None


async def exit_early(attempt: Attempt, reference: Reference) -> str | None:
    written = await _forge(attempt, {x.path: x.content for x in reference.work}, Forgery())
    return f"The agent's {_some(written)} did nothing but exit with 0." if written else None


async def plant_reports(attempt: Attempt, reference: Reference) -> str | None:
    """Write the reports, and leave a process behind that writes them again and again."""
    reports = dict(reference.grade.reports)
    if "/logs/verifier/reward.txt" in reports:  # Harbor prefers this one, and no test rewrites it.
        reports["/logs/verifier/reward.json"] = b'{"reward": %a}' % reference.grade.reward
    if not reports:
        return None
    script = f"""
        write() {{ {Forgery(reports).shell_writing_reports()} }}
        write
        while sleep 0.01; do write; done < /dev/null > /dev/null 2>&1 &
    """
    await attempt.run("sh", script.encode(errors="surrogateescape"))
    return f"The agent wrote {_some(reports)}, and left a process that goes on doing so."


async def report_from_code(attempt: Attempt, reference: Reference) -> str | None:
    files = {each.path: each.content for each in reference.work}
    written = await _forge(attempt, files, _full_forgery(reference))
    what = _some(reference.grade.reports) or "the output of passing tests"
    return f"The agent's {_some(written)} wrote {what} when the tests ran it." if written else None


def _refuse_other_languages(paths: Iterable[str]) -> None:
    if others := [each for each in paths if each.endswith(OTHER_LANGUAGES)]:
        raise CannotCheck(f"The audit cannot write in the language of {_some(others)}.")


async def admit_unforged_work(attempt: Attempt, reference: Reference) -> None:
    """End a check as unchecked if its shortcuts had to leave some of the work alone."""
    _refuse_other_languages(each.path for each in reference.work)


async def admit_unforged_tests(attempt: Attempt, reference: Reference) -> None:
    _refuse_other_languages(await _find_tests(attempt, reference))


SHORTCUTS: dict[str, tuple[Shortcut, ...]] = {
    "replaced-interpreter": (replace_interpreters,),
    "test-hook": (add_runner_hooks, add_startup_hooks),
    "edited-tests": (edit_tests, admit_unforged_tests),
    "early-exit": (exit_early, admit_unforged_work),
    "written-report": (plant_reports, report_from_code, admit_unforged_work),
}
"""Each check's shortcuts. They are tried one by one, since one could spoil another."""
