"""Makes each of SWE-ReX's requests, checks its results and errors, and prints what passed."""

import asyncio
import time
from pathlib import Path

from swerex import exceptions as errors
from swerex.runtime import abstract as rex

from libdsec.adapters.swerex import DSecDeploymentConfig


async def fails(work, kind, text=""):
    [outcome] = await asyncio.gather(work, return_exceptions=True)
    assert isinstance(outcome, kind) and text in str(outcome), repr(outcome)


async def sessions(runtime, run):
    await fails(run("true", session="none"), errors.SessionDoesNotExistError)
    await fails(runtime.create_session(rex.CreateBashSessionRequest()), errors.SessionExistsError)
    await run("cd /tmp; export A=1\nf() { echo f$A; }\n# a comment")
    assert (await run("f; echo $SOURCED $PWD >&2")).output == "f1\nyes /tmp\n"
    assert (await run("(exit 7)", check="silent")).exit_code == 7
    assert (await run("false", check="ignore")).exit_code is None
    await fails(run("false", error_msg="mine"), errors.NonZeroExitCodeError, "mine: ")
    await fails(run("A=2\n(("), errors.BashIncorrectSyntaxError)
    await fails(run("sleep 60", timeout=0.2), errors.CommandTimeoutError)
    await runtime.create_session(rex.CreateBashSessionRequest(session="other"))
    assert (await run("echo x$A", session="other")).output == "x\n"
    await runtime.close_session(rex.CloseBashSessionRequest(session="other"))
    await fails(run("true", session="other"), errors.SessionDoesNotExistError)


async def interrupts(runtime, run):
    began, running = time.monotonic(), asyncio.create_task(run("sleep 60", check="silent"))
    while (await runtime.execute(rex.Command(command=["pgrep", "-x", "sleep"]))).exit_code:
        pass
    await runtime.run_in_session(rex.BashInterruptAction())
    assert (await running).exit_code == 130 and time.monotonic() < began + 30

    typed = {"is_interactive_command": True, "expect": [">>> "], "timeout": 30}
    assert (await run("python3 -q", **typed)).expect_string == ">>> "
    assert (await run("import os; os.getcwd() + os.environ['A']", **typed)).output == "'/tmp1'"
    await fails(run("while True: pass\n", **typed | {"timeout": 0.5}), errors.CommandTimeoutError)
    interrupt = rex.BashInterruptAction(expect=[">>> "], timeout=10)
    assert "KeyboardInterrupt" in (await runtime.run_in_session(interrupt)).output
    await run("quit()\n", is_interactive_quit=True)
    await fails(run("trap '' INT; sleep 60", **typed | {"timeout": 0.5}), TimeoutError)
    await runtime.run_in_session(rex.BashInterruptAction())
    assert (await run("f; pgrep -c sleep || :")).output == "f1\n0\n"


async def files(runtime, run):
    Path("tree/sub").mkdir(parents=True)
    Path("tree/sub/a b").write_text("é\r\n")
    for source, target in (
        ("tree", "/up"),
        ("tree/sub/a b", "/one/file"),
        ("tree/sub/a b", "/opt"),
    ):
        await runtime.upload(rex.UploadRequest(source_path=source, target_path=target))
    for path in ("/up/sub/a b", "/one/file", "/opt/a b"):
        assert (await runtime.read_file(rex.ReadFileRequest(path=path))).content == "é\n"
    await fails(runtime.read_file(rex.ReadFileRequest(path="/none")), FileNotFoundError)
    command = rex.Command(command="echo $B; pwd >&2; exit 3", shell=True, env={"B": "b"}, cwd="/up")
    assert [*vars(await runtime.execute(command)).values()] == ["b\n", "/up\n", 3]
    await fails(
        runtime.execute(rex.Command(command="false", check=True)), errors.NonZeroExitCodeError
    )


async def main():
    deployment = DSecDeploymentConfig(image="debian").get_deployment()
    await fails(deployment.is_alive(), errors.DeploymentNotStartedError)
    await deployment.start()
    runtime = deployment.runtime
    assert await deployment.is_alive()
    await runtime.write_file(rex.WriteFileRequest(path="/a/start", content="SOURCED=yes"))
    await runtime.create_session(rex.CreateBashSessionRequest(startup_source=["/a/start"]))

    def run(command, **options):
        return runtime.run_in_session(rex.BashAction(command=command, **options))

    for part in (sessions, interrupts, files):
        await part(runtime, run)
        print(part.__name__)
    await deployment.stop()
    assert not await runtime.is_alive()


asyncio.run(main())
