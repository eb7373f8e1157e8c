"""The demo: a burst of sandboxes runs part of CPython's test suite, some with broken code."""

import asyncio
import random
import sys
import time
from dataclasses import dataclass

import click

from dsec.tools.dsecctl.output import show_progress
from dsec.tools.images.bootstrap import bootstrap_image
from libdsec import DSecClient, DSecContainerRunArgs, DSecError, Result, Sandbox, sync

IMAGE = "debian-demo"
# An apt pattern, since the package's name holds Python's version.
TEST_PACKAGE = "?name(^libpython3.*-testsuite$)"
_SUITES = ("test.test_colorsys", "test.test_fnmatch", "test.test_shlex", "test.test_textwrap")


@dataclass(frozen=True)
class Bug:
    """A bug to plant in a module of the standard library: `right` is replaced by `wrong`."""

    module: str
    right: str
    wrong: str


_BUGS = (
    Bug("colorsys", "ONE_THIRD = 1.0/3.0", "ONE_THIRD = 1.0/4.0"),
    Bug("fnmatch", "return match(name) is not None", "return match(name) is None"),
    Bug("shlex", "return \"''\"", 'return ""'),
    Bug("textwrap", "width = self.width - len(indent)", "width = self.width"),
)


async def _grade(sandbox: Sandbox, bug: Bug | None) -> Result:
    """Plant the bug, if there is one, run the test suites, and stop the sandbox."""
    async with sandbox:
        if bug:
            where = f"import {bug.module} as m; print(m.__file__, end='')"
            path = (await sandbox.exec(["python3", "-c", where])).stdout
            source = (await sandbox.read_file(path)).decode()
            if bug.right not in source:
                raise click.ClickException(f"this Python's {path} has no line {bug.right!r}")
            await sandbox.write_file(path, source.replace(bug.right, bug.wrong))
        return await sandbox.exec(["python3", "-m", "unittest", *_SUITES], timeout=600)


async def _burst(address: str, count: int, bugs: dict[int, Bug]) -> list[Result]:
    """Start `count` sandboxes at once, and grade each. `bugs` is indexed by their numbers."""
    async with DSecClient(address) as client:
        args = DSecContainerRunArgs(IMAGE, memory_limit_mb=512, cpu_cores_limit=1, job="demo")
        started = time.monotonic()
        sandboxes = []
        for created in await client.create_many([args] * count):
            if isinstance(created, DSecError):
                raise created
            sandboxes.append(created)
        click.echo(f"Started {count} sandboxes in {time.monotonic() - started:.2f} s.")
        click.echo(f"Running {', '.join(_SUITES)} in each ...")
        gradings = [_grade(sandbox, bugs.get(number)) for number, sandbox in enumerate(sandboxes)]
        return await asyncio.gather(*gradings)


@click.command()
@click.option("--count", default=100, show_default=True, type=click.IntRange(1, 1000))
@click.option("--seed", type=int, help="Chooses which sandboxes get a bug. Default: at random.")
def main(count: int, seed: int | None) -> None:
    rng = random.Random(seed)
    broken = sorted(rng.sample(range(count), max(1, count // 12)))
    bugs = {number: _BUGS[index % len(_BUGS)] for index, number in enumerate(broken)}
    try:
        with sync.DSecClient.embedded() as client:
            names = {image.name for image in client.list_images()}
            if IMAGE not in names:
                click.echo("Building the starter image with CPython's tests. This is done once.")
                with show_progress(IMAGE) as on_progress:
                    bootstrap_image(client, IMAGE, on_progress, include=[TEST_PACKAGE])
            started = time.monotonic()
            results = asyncio.run(_burst(client.address, count, bugs))
    except DSecError as error:
        raise click.ClickException(str(error)) from None

    failed = [number for number, result in enumerate(results) if result.exit_code != 0]
    for number in failed:
        verdict = (results[number].stderr.splitlines() or [results[number].outcome])[-1]
        click.echo(f"  sandbox {number:3}: exit code {results[number].exit_code}, {verdict}")
    click.echo(
        f"{count - len(failed)} passed, {len(failed)} failed in {time.monotonic() - started:.1f} s."
    )
    click.echo(f"Given a bug: {broken}\nFailed:      {failed}")
    click.echo("Exactly the broken ones failed." if failed == broken else "THE RESULTS ARE WRONG.")
    sys.exit(0 if failed == broken else 1)


if __name__ == "__main__":
    main()
