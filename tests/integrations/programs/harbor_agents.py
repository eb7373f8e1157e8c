"""Agents that use the environment as Harbor's own do."""

import asyncio
from pathlib import Path, PurePosixPath

from harbor.agents.nop import NopAgent
from harbor.agents.terminus_2.tmux_session import TmuxSession
from harbor.models.task.config import NetworkMode, NetworkPolicy

from libdsec import DSecClient


class Typist(NopAgent):
    """An agent that types into tmux, as Terminus does."""

    async def run(self, instruction, environment, context):
        session = TmuxSession("agent", environment, PurePosixPath("/logs/agent/pane"), None, None)
        await session.start()
        await session.send_keys(["python3", "Enter"], min_timeout_sec=1)
        await session.send_keys(
            ["print(6 * 7, file=open('answer', 'w'))", "Enter", "111 * 3", "Enter"]
        )
        await session.send_keys(["C-d"], min_timeout_sec=1)
        await session.send_keys(["echo done", "Enter"], block=True)
        assert "333" in await session.capture_pane()


class Prober(NopAgent):
    """An agent that checks the environment's commands, files, limits and network rules."""

    async def run(self, instruction, environment, context):
        result = await environment.exec("echo a; echo b >&2; sleep 99 & exit 3", user="nobody")
        assert (result.stdout, result.stderr, result.return_code) == ("a\nb\n", None, 3)
        work = environment.exec("setsid sleep 97 & exec sleep 99", timeout_sec=1)
        [error] = await asyncio.gather(work, return_exceptions=True)
        assert isinstance(error, RuntimeError) and "timed out after 1" in str(error)

        lines = []

        async def keep(line, stream):
            lines.append(line)

        with environment.scoped_output_callback(keep):
            work = environment.exec("cat; echo a; sleep 98 & echo b >&2; exit 4")
            result = await asyncio.wait_for(work, 30)
        assert (lines, result.stdout, result.return_code) == (["a\n", "b\n"], "a\nb\n", 4)
        assert (await environment.exec("pgrep -cx sleep")).stdout == "4\n"

        await environment.upload_file(__file__, "/tmp")
        await environment.download_file("/tmp/harbor_agents.py", self.logs_dir)
        assert (self.logs_dir / "harbor_agents.py").read_bytes() == Path(__file__).read_bytes()

        async with DSecClient() as client:

            async def info():
                return (await client.list(labels={"trial": environment.session_id}))[0]

            it = await info()
            assert (it.memory_limit_mb, it.cpu_cores_limit, it.disk_limit_mb) == (300, 1, 200)
            assert not it.network_rules
            hosts = ["one.test", "*.two.test", "192.0.2.0/24", "2001:db8::1", "2001:db8:1::/48"]
            policy = NetworkPolicy(network_mode=NetworkMode.ALLOWLIST, allowed_hosts=hosts)
            await environment.set_network_policy(policy)
            assert (await info()).network_rules == dict.fromkeys(hosts, True)
            await environment.set_network_policy(NetworkPolicy(network_mode=NetworkMode.PUBLIC))
            assert (await info()).network_rules == {"*": True}
        await environment.exec("echo 42 >answer")


class Filler(NopAgent):
    """An agent that fills its own disk."""

    async def run(self, instruction, environment, context):
        fill = "cat /dev/zero >>/big; sync /big; while echo >/$((++n)); do :; done"
        await environment.exec(f"for round in 1 2 3; do {fill}; done")


class Unlucky(NopAgent):
    """An agent whose sandbox the node loses, and which ignores the error."""

    async def run(self, instruction, environment, context):
        async with DSecClient() as client:
            await client.drain(stop=True)
            await client.drain(False)
        await asyncio.gather(environment.exec("true"), return_exceptions=True)
