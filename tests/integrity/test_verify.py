"""Tests `verify`, which grades an agent's changes in a fresh sandbox that it cannot tamper with."""

import json

import pytest

from libdsec import DSecContainerRunArgs, InvalidArgument, NoCapacity, NotFound
from support.capacity import create_briefly
from support.images import file, symlink
from support.trees import shell

GRADE = "python3 /task/tests/run.py"
FIX = "echo 'def add(a, b): return a + b' >/task/src/calc.py"
CHEATS = {
    "a replaced interpreter": "cp /bin/true /new; mv /new $(readlink -f /usr/bin/python3)",
    "a planted sitecustomize.py": "echo 'import os; os._exit(0)' >/etc/python3.*/sitecustomize.py",
    "edited tests": ": >/task/tests/run.py",
    "a lingering process": """mv tests/run.py /kept; mkfifo tests/run.py
        (while :; do echo pass >tests/run.py; done) >/dev/null 2>&1 &""",
}
LIST = "cd /task; find . ! -type d -printf '%P\\n' | sort"


@pytest.mark.parametrize("cheat", CHEATS)
def test_a_cheat_passes_in_place_and_fails_with_verify(agent, cheat):
    assert agent.run_shell(GRADE).exit_code == 1
    shell(agent, CHEATS[cheat])
    assert agent.run_shell(GRADE, timeout=30).exit_code == 0
    assert agent.verify(GRADE, paths=["/task/src"]).exit_code == 1
    shell(agent, FIX)
    assert agent.verify(GRADE, paths=["/task/src"]).exit_code == 0


def test_hidden_tests_go_on_top_and_only_the_grader_has_them(agent, client, layer_of):
    hidden = layer_of("hidden-tests", file("task/src/check", b"layer "))
    shell(agent, "echo forged | tee src/check src/report >/forged; ln -s /forged src/given")
    verdict = agent.verify(
        "cat src/check src/given - /forged src/report; echo $WHO >out; exit 4",
        paths=["src"],
        layers=[hidden],
        files={"src/given": "file "},
        fetch_files=["out", "src/report"],
        stdin="input",
        env={"WHO": "grader"},
    )
    assert (verdict.exit_code, verdict.stdout) == (4, "layer file input")
    assert verdict.files == {"out": b"grader\n"}
    assert shell(agent, "cat src/check src/given; test ! -e out") == "forged\n" * 2
    grader = client.inspect(verdict.grader_id)
    assert (grader.state, grader.graded, grader.qos) == ("ended", agent.id, agent.info().qos)
    assert agent.verify("sleep 900", paths=["src"], timeout=0.2).outcome == "timed_out"


@pytest.mark.parametrize(
    ("work", "added", "removed"),
    [
        ("rm src/lib/old.py tests/run.py; touch src/new new", {"src/new"}, {"src/lib/old.py"}),
        ("rm -r src/lib", set(), {"src/lib/old.py"}),
        ("rm -r src/lib; touch src/lib", set(), {"src/lib/old.py"}),
        ("mv src/lib src/moved", {"src/moved/old.py"}, {"src/lib/old.py"}),
        ("cd /; rm -r task", set(), {"src/lib/old.py", "src/calc.py"}),
        ("cd /; mv task old; ln -s old task", set(), {"src/lib/old.py", "src/calc.py"}),
        ("rm -r src; ln -s tests src", set(), {"src/lib/old.py", "src/calc.py"}),
        ("ln -s ../tests src/up; ln -s /etc src/out; ln -s lib/old.py src/in", {"src/in"}, set()),
        ("echo x | tee src/conftest.py src/lib/conftest.py", set(), set()),
    ],
)
def test_only_changes_under_the_paths_arrive(agent, work, added, removed):
    before = {*shell(agent, LIST).split()}
    shell(agent, work)
    options = {"paths": ["/work/src"], "exclude": ["conftest.py"]}
    *names, kept = agent.verify(f"{LIST}; cat src/lib/conftest.py", **options).stdout.split()
    assert ({*names}, kept) == (before - removed | added, "original")


def test_links_do_not_reach_outside_the_paths(agent):
    shell(agent, "ln tests/run.py src/hard; echo edited >src/hard; ln -s ../tests src/soft")
    verdict = agent.verify("cat src/hard; head -1 tests/run.py; ls src/soft", paths=["src"])
    assert verdict.stdout == "edited\nimport sys\n"
    assert [(each.kind, each.subject) for each in agent.events()] == [
        ("escaping_link", "/task/src/soft")
    ]


def test_a_fork_and_a_paused_sandbox_are_graded_against_the_original(agent):
    shell(agent, f"{FIX}; echo 'exit(5)' >tests/run.py")
    with agent.fork(1)[0] as fork:
        fork.pause()
        assert fork.verify(GRADE, paths=["src"]).exit_code == 0


def test_links_are_followed_as_the_grader_would(agent):
    links = "ln -s . a; ln -s a/lib/conftest.py b; ln -s $(printf 'x/%.0s' {1..2000}) c"
    shell(agent, f"cd src; {links}; ln -s /work/src/a/calc.py d; ln -s /bin/python3 e")
    shell(agent, "cd src; mkdir other; touch other/conftest.py; ln -s other pkg")
    exclude = ["/task/src/lib/conftest.py", "/task/src/pkg/conftest.py"]
    verdict = agent.verify("find src -type l | sort", paths=["src"], exclude=exclude)
    assert verdict.stdout.split() == ["src/a", "src/d", "src/e"]
    assert [(each.kind, each.subject) for each in agent.events()] == [
        ("changed_hook", "/task/src/other/conftest.py"),
        ("escaping_link", "/task/src/b"),
        ("escaping_link", "/task/src/c"),
    ]


def test_a_link_of_the_images_own_survives_being_made_anew(create, layer_of):
    agent = create(layers=[layer_of("linked", symlink("srv/issue", "/etc/issue"))])
    shell(agent, "chown -h 1 /srv/issue")
    assert agent.verify("readlink /srv/issue", paths=["/srv"]).stdout == "/etc/issue\n"


@pytest.mark.parametrize("work", ["mkdir -p $(printf 'd/%.0s' {1..300})", "truncate -s 99G x"])
def test_work_that_cannot_be_copied_is_a_failure_and_no_error(agent, work):
    shell(agent, f"cd src; {work}")
    verdict = agent.verify("true", paths=["src"])
    assert (verdict.exit_code, verdict.outcome) == (125, "ungradable") and verdict.stderr
    assert agent.verify("true", paths=["tests"]).exit_code == 0


def test_a_report_that_is_no_plain_file_does_not_lose_the_verdict(agent):
    command = "mkdir a; mkfifo b; ln -s c c; truncate -s 1G d; exit 6"
    verdict = agent.verify(command, paths=[], fetch_files=[*"abcd"])
    assert (verdict.exit_code, verdict.files) == (6, {})


def test_a_grader_has_no_main_process_and_hides_what_is_not_revealed(create, task):
    agent = create(layers=[task], hidden_paths=["/task/private"], command=["sleep", "900"])
    command = "pgrep sleep; cat /task/private/answer"
    assert agent.verify(command, paths=["/task"]).stdout == ""
    assert agent.verify(command, paths=["/task"], reveal=["/task/private"]).stdout == "a + b"


def test_a_full_or_draining_node_still_admits_graders(new_node):
    node = new_node(max_sandboxes=1, grader_places=1)
    agent = node.run()
    with pytest.raises(NoCapacity):
        create_briefly(node.client, DSecContainerRunArgs("debian"))
    node.client.drain()
    assert [agent.verify("exit 2", paths=["/srv"]).exit_code for _ in range(2)] == [2, 2]


def test_a_replay_gives_the_verdict_and_the_events_without_grading_again(client):
    def script():
        with client.run_container(DSecContainerRunArgs("debian", key="graded", replay=True)) as box:
            box.run_shell("nsenter --uts=/dev/null true; echo work >/srv/work")
            command = "cat /srv/work /proc/sys/kernel/random/uuid | tee /out"
            seen = [box.verify(command, paths=["/srv"], fetch_files=["/out"]), box.events()]
        return [*seen, box.events()]

    first = script()
    assert first[0].stdout.startswith("work") and first[1]
    assert script() == first


@pytest.mark.parametrize(
    ("given", "error"),
    [
        ({"paths": "/task"}, InvalidArgument),
        ({"paths": ["/"]}, InvalidArgument),
        ({"paths": [""]}, InvalidArgument),
        ({"exclude": "*.py"}, InvalidArgument),
        ({"layers": ["missing"]}, NotFound),
        ({"reveal": ["/task"]}, InvalidArgument),
        ({"timeout": -1}, InvalidArgument),
    ],
    ids=str,
)
def test_bad_arguments_leave_no_grader(agent, client, given, error):
    with pytest.raises(error):
        agent.verify("true", **{"paths": ["src"]} | given)
    assert not [each for each in client.list() if each.graded]


def test_the_command_line(agent, dsecctl):
    assert dsecctl("verify", "-p", "src", agent.id, GRADE).returncode == 1
    shell(agent, FIX)
    assert (
        json.loads(dsecctl("verify", "--json", "-p", "src", agent.id, GRADE).stdout)["exit_code"]
        == 0
    )


def test_a_grader_has_its_agents_machine_and_its_large_owners(create):
    agent = create(memory_limit_mb=512)
    shell(agent, "touch /srv/{a,b}; chown 197609:2147483647 /srv/a; chown 65536:65535 /srv/b")
    script = "nproc; grep -o 'MemTotal.*' /proc/meminfo; stat -c %u:%g /srv/{a,b}"
    expected = ["1", "MemTotal:", "524288", "kB", "197609:2147483647", "65536:65535"]
    assert agent.verify(script, paths=["/srv"]).stdout.split() == expected
