"""`dsecctl ui`, in a real browser."""

import contextlib
import http.client
import urllib.parse

import pytest

from libdsec import DSecContainerRunArgs, DSecRolloutArgs, DSecVMRunArgs
from support.browser import chromium, web_view

MARKUP = "<img src=x onerror=alert(1)><script>alert(2)<\\script>"


@pytest.fixture
def page(node):
    """Return a page that has been invited. It must meet no error, dialog or other server."""
    with web_view(node.address) as invitation, chromium() as browser:
        page = browser.new_page()
        troubles = []
        origin = invitation.partition("/?")[0]
        page.on("pageerror", troubles.append)
        page.on("dialog", troubles.append)
        page.on("console", lambda message: message.type == "error" and troubles.append(message))
        page.on("request", lambda each: origin in each.url or troubles.append(each))
        page.goto(invitation)
        yield page
        assert troubles == []


def text_with(page, selector, text):
    """Wait for an element that has a text, and return all of that element's."""
    return page.locator(selector, has_text=text).first.text_content()


@pytest.mark.slow
def test_three_clicks_lead_to_a_cause_and_hostile_text_stays_text(page, create, client, job):
    job += MARKUP
    create(job=job).record_reward(1)
    agent = create(job=job, labels={MARKUP: "\x1b[31m\u202e"}, keep_disk="failed")
    agent.write_file(f"/srv/{MARKUP}\x1b", f"{MARKUP}\n")
    agent.verify("cat /srv/*; printf '\\e[31mred'; exit 1", paths=["/srv"])
    agent.record_reward(0, note=MARKUP)
    agent.stop()

    page.get_by_role("link", name=job).click()
    page.get_by_role("link", name="wrong answer").click()
    text_with(page, "a.tag", "cause:wrong_answer")
    assert page.locator("a.id").all_text_contents() == [agent.id[:12]]
    assert text_with(page, "td .tag", MARKUP) == f"{MARKUP}=␛[31m\\u202e"
    page.locator("a.id").click()
    assert text_with(page, ".why", "did not pass").endswith("␛[31mred")
    assert text_with(page, "li.failed pre", "red") == f"{MARKUP}\n␛[31mred"
    assert text_with(page, ".change code", "/srv") == f"/srv/{MARKUP}␛"
    assert text_with(page, ".patch .added", "img") == f"+{MARKUP}\n"
    assert page.locator("main img, main script").count() == 0 and "token" not in page.url


@pytest.mark.slow
def test_it_follows_a_running_rollout_and_leaves_no_trace(page, client, job):
    args = DSecContainerRunArgs("debian")
    command = 'curl -s "$OPENAI_BASE_URL/chat/completions" -d \'{"messages": ["a question"]}\''
    rollout = client.start_rollout(DSecRolloutArgs(args, f"{command}; sleep 99", args, job=job))
    try:
        page.get_by_role("link", name=job).click()
        page.get_by_role("link", name=rollout.sandbox_id[:12]).click()
        text_with(page, "li", "unanswered")
        rollout.answer(rollout.next_call(), "an answer")
        client.attach(rollout.sandbox_id).run_shell("echo later | tee /srv/new")
        assert "a question" in text_with(page, "li.running", "an answer")
        text_with(page, "li pre", "later")
        page.get_by_role("button", name="Compare").click()
        text_with(page, ".change", "/srv/new")
        steps = client.trajectory(rollout.sandbox_id)
        assert [each.operation for each in steps] == ["create", "run"]
    finally:
        rollout.stop()
        rollout.remove()


@pytest.mark.thorough
def test_it_shows_a_vms_screen(page, client, system_disk):
    with client.run_vm(DSecVMRunArgs("system", memory_limit_mb=256, aether=False)) as vm:
        page.goto(f"{page.url}#sandbox={vm.id}")
        page.get_by_role("button", name="screenshot").click()
        page.wait_for_selector("img.screen")
        assert page.evaluate(
            "() => document.images[0].decode().then(() => document.images[0].width)"
        )


def test_only_the_first_holder_of_the_token_gets_any_data(node):
    with web_view(node.address) as invitation:
        address = urllib.parse.urlsplit(invitation)
        token = address.query.removeprefix("token=")

        def ask(path, secret="", method="GET", **headers):
            with contextlib.closing(http.client.HTTPConnection(address.netloc)) as connection:
                headers["Authorization"] = f"Bearer {secret}"
                connection.request(method, path, headers=headers)
                response = connection.getresponse()
                return response.status, response.read().decode()

        assert address.hostname == "127.0.0.1" and ask("/")[0] == 200
        refused = [ask("/api/overview"), ask("/api/overview", token), ask("/api/key", "\xe9")]
        assert {status for status, _ in refused} == {401}
        assert ask("/api/key", token, Host="elsewhere.example")[0] == 403
        key = ask("/api/key", token)[1].split('"')[3]
        assert ask("/api/key", token)[0] == 401 and ask("/api/overview", key)[0] == 200
        assert ask("/api/job", key)[0] == 400 and ask("/../server.py", key)[0] == 404
        assert ask("/api/overview", key, "POST")[0] == 501
