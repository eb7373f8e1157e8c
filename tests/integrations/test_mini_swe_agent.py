"""mini-swe-agent with a scripted model, in its SWE-bench batch and in a rollout's worker.

In the worker, the script is behind the model endpoint, so mini-swe-agent's own client runs too.
"""

import json

import pytest

from dsec.tools.harness.ports import reserve_ports
from libdsec import DSecContainerRunArgs, DSecRolloutArgs
from support.trees import write_files

pytestmark = [pytest.mark.framework("mini-swe-agent"), pytest.mark.timeout(900)]

IMAGE = "swebench/sweb.eval.x86_64.own_1776_sums-1"
LAYOUT = """
mkdir -p /testbed /opt/testbed/bin && cd /testbed
ln -s /usr/bin/python3 /opt/testbed/bin/python
echo 'export PATH=/opt/testbed/bin:$PATH' >/root/.bashrc
echo 'def add(a, b): return a - b' >sums.py
printf 'from sums import add\\nassert add(2, 2) == 4\\n' >test_sums.py
git init -q && git add . && git -c user.name=a -c user.email=a@a.test commit -qm Start
"""
TEST = "python -B test_sums.py"
SCRIPT = [
    TEST,
    "sed -i 's/a - b/a + b/' sums.py",
    TEST,
    "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT && git diff",
]


@pytest.fixture(scope="module")
def image(node):
    with node.client.run_container(DSecContainerRunArgs("debian")) as maker:
        assert maker.run_shell(f"set -e; {LAYOUT}").exit_code == 0
        return maker.pack_diff(IMAGE, keep=["/testbed"]).name


def passes(sandbox):
    return sandbox.run_shell(f". ~/.bashrc; {TEST}", cwd="/testbed").exit_code == 0


def test_the_batch(run, recipe, image, create, client, tmp_path):
    actions = [[{"command": each}] for each in ["sleep 9", "a\0b", *SCRIPT]]
    outputs = [{"role": "assistant", "content": "", "extra": {"actions": x}} for x in actions]
    model = {"model_class": "deterministic", "model_name": "script", "outputs": outputs}
    model["observation_template"] = "{{output.returncode}} {{output.exception_info}}"
    # The second one's registry is down, which is the platform's fault.
    rows = [
        {"instance_id": "own__sums-1"},
        {"instance_id": "b", "image_name": f"127.0.0.1:{reserve_ports()}/b"},
    ]
    files = {"data/test.jsonl": "\n".join(json.dumps(x | {"problem_statement": "a"}) for x in rows)}
    files["own.yaml"] = json.dumps({"model": model, "environment": {"timeout": 2}})
    write_files(tmp_path, files)
    line = recipe("mini-swe-agent", "sh")[0].splitlines()[-1].partition(" --")[0]
    output = run(
        *line.split(), "--subset=data", "--split=test", "-oout", "-cswebench.yaml", "-cown.yaml"
    )
    predictions = json.loads((tmp_path / "out/preds.json").read_text())
    assert [*predictions] == ["own__sums-1"], output
    assert {each.labels["task"] for each in client.summaries(job="out")} == {"own__sums-1"}
    messages = json.loads(next(tmp_path.glob("out/own*/*.json")).read_text())["messages"]
    seen = [each["content"] for each in messages[2:] if each["role"] == "user"]
    assert [each.split()[0] for each in seen] == ["-1", "-1", "1", "0", "0"], output
    assert "timed out" in seen[0]
    sandbox = create(image)
    assert not passes(sandbox)
    sandbox.run_shell("git apply", cwd="/testbed", stdin=predictions["own__sums-1"]["model_patch"])
    assert passes(sandbox)


def test_in_a_rollout_worker(client, recipe, image, environment):
    client.build_layer(next(environment.glob("lib/*/site-packages")), "mini", at="/opt/mini")
    env = {"PYTHONPATH": "/opt/mini", "LITELLM_LOCAL_MODEL_COST_MAP": "true"}
    args = DSecRolloutArgs(
        worker=DSecContainerRunArgs("debian", layers=["mini"], env=env),
        command=["python3", "/loop.py", "add subtracts"],
        files={"/loop.py": recipe("mini-swe-agent", "python")[0]},
        sandbox=DSecContainerRunArgs(image),
    )
    rollout, results = client.start_rollout(args), []
    sandbox = client.attach(rollout.sandbox_id)

    def policy(call):
        results.append(passes(sandbox))
        function = {"name": "bash", "arguments": json.dumps({"command": SCRIPT[len(results) - 1]})}
        calls = [{"id": f"call{len(results)}", "type": "function", "function": function}]
        message = {"role": "assistant", "content": "", "tool_calls": calls}
        return {"choices": [{"index": 0, "message": message, "finish_reason": "tool_calls"}]}

    result = rollout.serve(policy)
    assert result.outcome == "completed", result.log
    assert "+def add(a, b): return a + b" in result.value["submission"]
    assert results == [False, False, True, True] and passes(sandbox)
    rollout.remove()
