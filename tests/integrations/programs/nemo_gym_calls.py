"""Makes each of NeMo Gym's calls on a sandbox, through the provider that its entry point names."""

import asyncio
from pathlib import Path

from nemo_gym.sandbox import (
    AsyncSandbox,
    SandboxCreateError,
    SandboxResources,
    SandboxSpec,
    SandboxStatus,
    create_provider,
)
from other_client import cause_a_fault

from libdsec import Unavailable

PROVIDER = {"dsec": {"run_args": {"network_rules": {"broken": True}}}}


async def raises(kind, call):
    try:
        await call
    except kind:
        return True
    return False


async def calls():
    spec = SandboxSpec(
        image="docker://debian",
        workdir="/srv",
        env={"A": "1"},
        files={"/srv/given": "text"},
        resources=SandboxResources(cpu=1, memory_mib=64),
    )
    async with await AsyncSandbox(PROVIDER, spec).start() as sandbox:
        result = await sandbox.exec(
            "cat given; echo $A$B; id -un >&2; exit 3", env={"B": "2"}, user="nobody"
        )
        assert (result.stdout, result.stderr, result.return_code) == ("text12\n", "nobody\n", 3)
        assert result.error_type is None
        assert (await sandbox.exec("sleep 60", timeout_s=0.2)).error_type == "timeout"
        assert (await sandbox.exec("python3 -c \"b'x' * (99 << 20)\"")).return_code == 137

        Path("sent").write_bytes(bytes(range(256)))
        await sandbox.upload("sent", "/new/file")
        await sandbox.download("/new/file", "back/file")
        assert Path("back/file").read_bytes() == bytes(range(256))

        await sandbox.pause()
        assert await sandbox.status() == SandboxStatus.PAUSED
        await sandbox.resume()
        other = await AsyncSandbox.connect(
            await sandbox.serialize(), provider=create_provider(PROVIDER)
        )
        assert (await other.exec("cat given")).stdout == "text"
        await other.disconnect()
        assert await sandbox.status() == SandboxStatus.RUNNING
    assert await raises(SandboxCreateError, AsyncSandbox(PROVIDER, SandboxSpec(image="no")).start())


async def a_fault_that_no_call_has_met():
    sandbox = await AsyncSandbox(PROVIDER, SandboxSpec(image="debian")).start()
    await sandbox.exec("echo 0 > /reward")
    await asyncio.to_thread(cause_a_fault, framework="nemo-gym")
    assert await sandbox.status() == SandboxStatus.ERROR
    assert await raises(Unavailable, sandbox.download("/reward", "reward"))
    assert await raises(Unavailable, sandbox.exec("true"))
    assert await raises(Unavailable, sandbox.stop())


asyncio.run(calls())
asyncio.run(a_fault_that_no_call_has_met())
