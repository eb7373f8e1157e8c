"""Tests that `pack_diff` drops a home's own credentials, and nothing that only looks like them."""

import pytest

from dsec.lazyfs.snapshots.credential_files import holds_credential
from support.trees import shell

COMMIT = "git init -q; git add -A; git -c user.name=x -c user.email= commit -qm x"
LOOK_ALIKES = [".azure/x.yml", "tests/fixtures/.netrc", ".pypirc", "docs/.bash_history", ".npmrc"]
WITH_PASSWORD = "[global]\nindex-url = https://ann:s3cr3t@index.test/simple\n"
WITHOUT_PASSWORD = "[global]\nindex-url = https://index.test/simple\n"


@pytest.mark.parametrize("repository", ["/srv/project", "/home/project", "/is-home"])
def test_a_repository_stays_clean(create, name, repository):
    sandbox = create(env={"HOME": "/is-home"})
    for path in LOOK_ALIKES:
        sandbox.write_file(f"{repository}/{path}", "password = example1\n")
    shell(sandbox, f"cd {repository}; {COMMIT}")
    assert sandbox.pack_diff(name).dropped == {}
    assert shell(create(name), f"git -C {repository} status --porcelain") == ""


def test_the_logins_of_every_home_are_dropped(create, name):
    sandbox = create(env={"HOME": "/given", "CODEX_HOME": "/opt/codex"})
    shell(sandbox, f"useradd -md /var/lib/ann ann; mkdir /data; cd /root; touch x; {COMMIT}")
    shell(sandbox, "ln -s /data /root/.config")
    dropped = {
        "/root/.codex/auth.json": "{}",
        "/root/.claude/.credentials.json": "{}",
        "/root/.pip/pip.conf": WITH_PASSWORD,
        "/data/gh/hosts.yml": "login",
        "/var/lib/ann/.netrc": "login",
        "/var/lib/ann/.config/pip/pip.conf": WITH_PASSWORD,
        "/given/.gemini/oauth_creds.json": "{}",
        "/given/.claude.json": '{"primaryApiKey": "sk-ant-1234"}',
        "/opt/codex/auth.json": "{}",
        "/etc/pip.conf": WITH_PASSWORD,
    }
    kept = {
        "/given/.pip/pip.conf": WITHOUT_PASSWORD,
        "/root/.npmrc": "registry=https://registry.test/\n",
        "/root/.codex/config.toml": 'model = "m"\n',
        "/root/project/.codex/auth.json": "{}",
    }
    for path, text in (dropped | kept).items():
        sandbox.write_file(path, text)
    assert sandbox.pack_diff(name).dropped == dict.fromkeys(dropped, "credentials")
    found = create(name).run_shell(f"ls {' '.join(dropped | kept)}").stdout
    assert sorted(found.split()) == sorted(kept)


@pytest.mark.parametrize(("original", "shown"), [(WITHOUT_PASSWORD,) * 2, (WITH_PASSWORD, "")])
def test_the_images_settings_show_again_unless_they_hold_a_password(create, name, original, shown):
    builder = create()
    builder.write_file("/etc/pip.conf", original)
    sandbox = create(builder.pack_diff(f"{name}:1", keep=["*"]).name)
    sandbox.write_file("/etc/pip.conf", WITH_PASSWORD + "timeout = 5\n")
    assert create(sandbox.pack_diff(name).name).run_shell("cat /etc/pip.conf").stdout == shown


@pytest.mark.parametrize(
    "text",
    [
        "//registry.test/:_authToken=npm_abc123",
        "_auth = YW5uOnB3",
        '"//registry.test/:_authToken" "abc123"',
        "npmAuthToken: abc123",
        "[pypi]\nusername = __token__\npassword = pypi-abc",
        '{"auths": {"registry.test": {"auth": "YW5uOnB3"}}}',
        '{"env": {"ANTHROPIC_AUTH_TOKEN": "abc123"}}',
        "<server><password>abc</password></server>",
        '<add key="ClearTextPassword" value="abc" />',
        'BUNDLE_GEMS__EXAMPLE__COM: "ann:pw"',
        "[http]\n\textraHeader = Authorization: Basic YW5uOnB3",
        'Acquire::http::Proxy "http://ann:pw@proxy.test:3128";',
        "channels:\n  - https://conda.test/t/ab-12345678-1234-1234-1234/main",
    ],
)
def test_settings_with_a_password_are_recognised(text):
    assert holds_credential(text.encode())


@pytest.mark.parametrize(
    "text",
    [
        "//registry.test/:_authToken=${NPM_TOKEN}\nalways-auth=true",
        "[user]\n\tname = Ann\n\tsigningkey = ABCD1234\n[credential]\n\thelper = store",
        '[url "ssh://git@git.test/"]\n\tinsteadOf = https://git.test/',
        '{"auths": {"registry.test": {}}, "credsStore": "pass"}',
        '{"lastTotalInputTokens": 1234, "hasCompletedOnboarding": true}',
        'env_key = "OPENAI_API_KEY"\nmodel_max_output_tokens = 4096',
        "<server><password>${env.PASSWORD}</password></server>",
        '<add key="index" value="https://index.test/v3" />',
        "deb [signed-by=/usr/share/keyrings/a.gpg] http://deb.test/debian stable main",
        "[global]\nkeyring-provider = subprocess\ntrusted-host = index.test:8080",
    ],
)
def test_settings_without_a_password_are_not(text):
    assert not holds_credential(text.encode())
