"""The `top` subcommand, which shows the resources that each sandbox is using."""

import contextlib
import dataclasses
import itertools
import shutil
import sys
import time
from typing import Any

import click

from dsec.tools.dsecctl import output
from dsec.tools.dsecctl.connect import connect
from dsec.tools.dsecctl.options import seconds
from dsec.tools.dsecctl.pairs import pairs_option
from libdsec import NodeLoad, SandboxEnded, SandboxInfo, Stats
from libdsec.sync import DSecClient

_HEADINGS = ["ID", "IMAGE", "CPU", "MEMORY", "SWAP", "PEAK", "LIMIT", "DISK", "PROCESSES", "JOB"]
_HOME_AND_CLEAR = "\x1b[H\x1b[J"


@dataclasses.dataclass
class Sample:
    """One reading of one sandbox. `cpu_percent` is its use of a core since the reading before."""

    info: SandboxInfo
    stats: Stats
    taken_at: float
    cpu_percent: float = 0

    def row(self) -> list[str]:
        info = self.info
        stats = self.stats
        sizes = [
            stats.memory_bytes,
            stats.swapped_bytes,
            stats.memory_peak_bytes,
            info.memory_limit_mb << 20,
            stats.disk_bytes or 0,
        ]
        return [
            info.id[:12],
            info.container_image,
            "paused" if info.state == "paused" else f"{self.cpu_percent:.0f}%",
            *(f"{size / 2**20:.0f}M" for size in sizes),
            str(stats.processes),
            info.job or "",
        ]


def _sample(client: DSecClient, filters: dict[str, Any], before: list[Sample]) -> list[Sample]:
    """Take a reading of each sandbox, without its disk use, and return the busiest first."""
    earlier = {each.info.id: each for each in before}
    samples = []
    for info in client.list(**filters):
        with contextlib.suppress(SandboxEnded):
            now = Sample(info, client.stats(info.id, disk=False), time.monotonic())
            if then := earlier.get(info.id):
                used = now.stats.cpu_time_s - then.stats.cpu_time_s
                now.cpu_percent = 100 * used / (now.taken_at - then.taken_at)
            samples.append(now)
    return sorted(samples, key=lambda each: (-each.cpu_percent, -each.stats.memory_bytes))


def _with_disk(client: DSecClient, sample: Sample) -> Sample:
    """Add the sandbox's disk use to a sample. That is slow, so it is done only for rows shown."""
    with contextlib.suppress(SandboxEnded):
        disk_bytes = client.stats(sample.info.id).disk_bytes
        sample.stats = dataclasses.replace(sample.stats, disk_bytes=disk_bytes)
    return sample


def _describe(load: NodeLoad) -> str:
    sizes = f"{load.available_bytes >> 20}M free, {load.swapped_bytes >> 20}M swapped"
    sizes += f", {load.merged_bytes >> 20}M merged"
    return f"Node: {sizes}; pressure {load.memory_pressure:.0%}; {load.waiting} waiting"


def _draw(client: DSecClient, samples: list[Sample]) -> None:
    """Clear the terminal, and draw as many rows as fit on it."""
    columns, lines = shutil.get_terminal_size()
    cpu = sum(each.cpu_percent for each in samples)
    memory = f"{sum(each.stats.memory_bytes for each in samples) >> 20} MiB"
    rows = (_with_disk(client, each).row() for each in samples[: max(0, lines - 5)])
    text = [f"{len(samples)} sandboxes, {cpu:.0f}% of a core, {memory}. Ctrl-C quits."]
    text += [_describe(client.node_load()), ""]
    text += output.table(_HEADINGS, rows)
    click.echo(_HOME_AND_CLEAR + "\n".join(line[:columns] for line in text))


@click.command()
@click.option("--job", help="Only this job's.")
@pairs_option("-l", "--label", "labels", help="Only those with this label.")
@click.option(
    "--interval", default=1.0, show_default=True, type=click.FloatRange(0.1, 3600), callback=seconds
)
@click.option("--once", is_flag=True, help="Print one table, as it does when not on a terminal.")
@output.json_option
def top(interval: float, once: bool, as_json: bool, **filters: Any) -> None:
    """Show what each sandbox is using, the busiest first, and keep it up to date.

    \b
    Examples:
      dsecctl top
      dsecctl top --job eval --json
    """
    with connect() as client:
        samples = _sample(client, filters, [])
        for count in itertools.count():
            time.sleep(interval if count else min(interval, 0.5))
            samples = _sample(client, filters, samples)
            if once or as_json or not sys.stdout.isatty():
                break
            _draw(client, samples)
        samples = [_with_disk(client, each) for each in samples]
        load = client.node_load()
    if as_json:
        output.print_json(
            [{"id": s.info.id, "cpu_percent": s.cpu_percent, **vars(s.stats)} for s in samples]
        )
    else:
        output.print_table(_HEADINGS, (each.row() for each in samples))
        click.echo(_describe(load))
