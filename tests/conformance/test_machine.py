"""Tests that programs find an ordinary machine, with the image's own settings."""

import pytest

from libdsec import InvalidArgument
from support import images

USERS = pytest.mark.parametrize("user", ["root", "nobody"])


def output(sandbox, script, **options):
    result = sandbox.run_shell(f"set -e\n{script}", timeout=100, **options)
    assert result.exit_code == 0, result
    return result.stdout


@pytest.fixture(scope="module")
def configured_image(importer, starter_tarball, scratch):
    top = images.tar(
        images.file("etc/passwd", b"root:x:0:0::/root:/bin/sh\ndev:x:1000:1000::/home/dev:/bin/sh"),
        images.file("etc/group", b"root:x:0:\ndev:x:1000:\nextra:x:2000:other,dev\n"),
        images.directory("home/dev", uid=1000, gid=1000, mode=0o700),
        images.file("opt/tools/greet", b"#!/bin/sh\necho greetings\n", mode=0o755),
        images.file("opt/first", b"old\n"),
        images.hard_link("opt/second", "opt/first"),
    )
    config = {
        "Env": ["PATH=/opt/tools:/usr/bin", "KEPT=a=b", "REPLACED=image"],
        "User": "dev",
        "WorkingDir": "/srv/app",
        "Entrypoint": ["touch", "/tmp/entered"],
    }
    source = images.oci_layout(scratch(), [starter_tarball.read_bytes(), top], config)
    return importer.import_image(source, "configured").name


@pytest.mark.capability("image")
def test_the_images_settings_apply(create, configured_image):
    sandbox = create(configured_image, env={"REPLACED": "mine"})
    script = "greet; echo $PATH $KEPT $REPLACED $NEW $HOME $PWD; id; touch here; ls /tmp"
    assert output(sandbox, script, env={"NEW": "call"}).splitlines() == [
        "greetings",
        "/opt/tools:/usr/bin a=b mine call /home/dev /srv/app",
        "uid=1000(dev) gid=1000(dev) groups=1000(dev),2000(extra)",
    ]
    assert sandbox.exec(["greet"]).stdout == "greetings\n"
    assert (sandbox.info().init_user, sandbox.info().workdir) == ("dev", "/srv/app")


@pytest.mark.capability("image")
def test_arguments_override_the_images_settings(create, configured_image):
    sandbox = create(configured_image, init_user="root", workdir="/opt", hostname="box")
    assert output(sandbox, "echo $(id -u) $HOME $PWD $(uname -n)") == "0 /root /opt box\n"


@pytest.mark.capability("image")
def test_the_default_user_survives_its_removal(create, configured_image):
    sandbox = create(configured_image)
    output(sandbox, "rm /etc/passwd /etc/group; mkfifo /etc/passwd", user="root")
    assert sandbox.exec(["printenv", "HOME"], timeout=30).stdout == "/home/dev\n"


@pytest.mark.parametrize("args", [{"init_user": "ghost"}, {"workdir": "/etc/passwd/below"}])
def test_settings_that_the_image_cannot_meet_fail_the_create(create, args):
    with pytest.raises(InvalidArgument, match=next(iter(args.values()))):
        create(**args)


@pytest.mark.capability("image")
def test_file_operations_on_the_images_own_files(create, configured_image):
    script = """
        python3 -c 'import os; os.rename("/opt/tools", "/opt/moved")'; /opt/moved/greet
        echo new > /opt/first; cat /opt/second
        rm -r /usr/share/doc; mkdir /usr/share/doc; ls /usr/share/doc
        chown 1234:2345 /opt/first; chmod 4711 /opt/first; stat -c '%u %g %a %h' /opt/second
        echo '10.0.0.1 added' >> /etc/hosts; getent hosts added | wc -l
    """
    expected = "greetings\nnew\n1234 2345 4711 2\n1\n"
    assert output(create(configured_image, init_user="root"), script) == expected


@USERS
def test_signals_descriptors_and_umask_are_fresh(sandbox, user):
    status = sandbox.exec(["grep", "-E", "^Sig(Blk|Ign)|^Umask", "/proc/self/status"], user=user)
    assert status.stdout.split()[1::2] == ["0022", "0" * 16, "0" * 16]
    assert sandbox.exec(["ls", "/proc/self/fd"], user=user).stdout.split() == ["0", "1", "2", "3"]
    assert output(sandbox, "yes | head -1; echo ${PIPESTATUS[0]}", user=user) == "y\n141\n"


@USERS
def test_dev_and_tmp(sandbox, user):
    script = """
        echo gone > /dev/null; head -c 4 /dev/zero /dev/urandom /dev/random -q | wc -c
        echo x 2> /dev/null > /dev/full || echo full
        cat /dev/stdin > /dev/stdout; echo > /dev/stderr; cat <(echo substituted)
        touch /tmp/a /dev/shm/a; stat -c %a /tmp /dev/shm
        python3 -c 'import multiprocessing as m, os, pty
print(os.isatty(pty.openpty()[1]), m.Pool(2).map(abs, [-1]))'
    """
    expected = "12\nfull\ngiven\nsubstituted\n1777\n1777\nTrue [1]\n"
    assert output(sandbox, script, user=user, stdin="given\n") == expected


@USERS
def test_names_resolve_and_loopback_works(sandbox, user):
    code = """if True:
        import socket, threading
        print(socket.gethostbyname("localhost"), socket.gethostbyname(socket.gethostname())[:4])
        server = socket.create_server(("", 80))
        threading.Thread(target=lambda: server.accept()[0].send(b"served")).start()
        print(socket.create_connection(("localhost", 80)).recv(9), socket.if_nameindex()[0])
    """
    result = sandbox.exec(["python3", "-c", code], user=user, timeout=60)
    assert result.stdout == "127.0.0.1 127.\nb'served' (1, 'lo')\n", result


def test_root_can_install_packages_and_switch_users(sandbox):
    script = """
        cd /tmp; mkdir -p p/DEBIAN p/usr/bin
        printf '%s\n' 'Package: probe' 'Version: 1' 'Architecture: all' 'Maintainer: none' \
            'Description: none' > p/DEBIAN/control
        printf '#!/bin/sh\nadduser --system probe\n' > p/DEBIAN/postinst
        chmod 755 p/DEBIAN/postinst
        cp /usr/bin/id p/usr/bin/probe; chmod 4755 p/usr/bin/probe
        { dpkg-deb -b p probe.deb; apt-get install -y ./probe.deb; } >&2
        su -s /bin/sh probe -c 'id -un; probe -un'
        dpkg -r probe >&2; command -v probe || echo removed
    """
    assert output(sandbox, script) == "probe\nroot\nremoved\n"


def test_what_entry_scripts_do(sandbox):
    script = """
        chown nobody /dev/stdout /dev/stderr; ulimit -c "$(ulimit -Hc)"
        python3 -c 'import os; os.sendfile(1, os.open("/etc/hostname", os.O_RDONLY), 0, 3)'
    """
    assert output(sandbox, script) == sandbox.id[:3]


def test_git_works(sandbox):
    script = """
        git init -q /repo; cd /repo; echo a > a; git add a
        git -c user.name=n -c user.email=n@localhost commit -qm first
        git clone -q . /copy; cat /copy/a
    """
    assert output(sandbox, script) == "a\n"


def test_orphans_are_reaped(sandbox):
    script = "(true &); (true &); while ps -eo stat | grep -q Z; do sleep .02; done; echo none"
    assert output(sandbox, script) == "none\n"
