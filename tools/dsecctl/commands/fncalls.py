"""The `fn` subcommand, which runs one source file as a function call."""

import sys
from pathlib import Path
from typing import IO, Any

import click

from dsec.tools.dsecctl import output
from dsec.tools.dsecctl.completion import image_names
from dsec.tools.dsecctl.connect import connect
from dsec.tools.dsecctl.options import gpu_options, layer_option, size_option
from dsec.tools.dsecctl.pairs import pairs_option
from libdsec import DSecFnCallArgs

_LANGUAGES = {
    ".c": "c",
    ".cc": "cpp",
    ".cpp": "cpp",
    ".cxx": "cpp",
    ".go": "go",
    ".java": "java",
    ".js": "javascript",
    ".py": "python",
    ".rs": "rust",
    ".sh": "bash",
}


@click.command("fn")
@click.option("--image", default="debian", show_default=True, shell_complete=image_names)
@click.option("--language", help="Default: by the file's ending.")
@click.option("-i", "--interactive", is_flag=True, help="Pass on standard input, read to its end.")
@click.option(
    "--file", "files", multiple=True, type=click.File("rb"), help="Put it beside the code."
)
@click.option("--preload", multiple=True, metavar="MODULE", help="Import it before the call.")
@click.option("--timeout", type=float, help="Seconds. Default: 30.")
@size_option("-m", "--memory", "memory_limit_mb", help="Such as 512m. Default: 1g.")
@pairs_option("-e", "--env", help="Set a variable. NAME alone passes on your own.")
@click.option("--job", help="The job that counts it.")
@layer_option
@gpu_options
@output.json_option
@click.argument("source", metavar="FILE", type=click.File("rb"))
def fncall(
    source: IO[bytes],
    image: str,
    language: str | None,
    interactive: bool,
    files: tuple[IO[bytes], ...],
    as_json: bool,
    **fields: Any,
) -> None:
    """Run a source file as a function call, and exit as it does.

    \b
    Examples:
      dsecctl fn solve.py
      dsecctl fn -i --image gcc --timeout 2 solve.cpp < input.txt
    """
    language = language or _LANGUAGES.get(Path(source.name).suffix.lower())
    if not language:
        raise click.UsageError(f"give --language, since the name {source.name!r} does not tell it")
    code = source.read()
    stdin = sys.stdin.buffer.read() if interactive else None
    beside = {Path(each.name).name: each.read() for each in files}
    with connect(or_embedded=True) as client:
        result = client.run_fncall(DSecFnCallArgs(image, code, language, stdin, beside, **fields))
    output.exit_with(result, as_json)
