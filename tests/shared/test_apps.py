"""`shared://APP`."""

import os
import shutil
import subprocess
import sys
import uuid
from pathlib import Path

import pytest

from fastlimit import Limiter, StoreError
from tests.shared.processes import NOBODY, fork, join, needs_root, only_file


@pytest.fixture
def app():
    word = f"test.{uuid.uuid4().hex}"
    yield word
    for left in Path("/tmp").glob(f"fastlimit-*-{word}"):
        left.unlink() if left.is_symlink() else shutil.rmtree(left)


@pytest.fixture
def directory(app):
    return Path(f"/tmp/fastlimit-{os.geteuid()}-{app}")


def allow(app):
    return Limiter("2/hour", name="api", store=f"shared://{app}").allow()


def test_a_service_cron_and_a_shell_agree(app, directory, tmp_path):
    code = "import sys, fastlimit; print(fastlimit.Limiter('2/hour', name='api', store=sys.argv[1]).allow())"

    def allow_in(place, url):
        (tmp_path / place).mkdir()
        variables = dict.fromkeys(["HOME", "TMPDIR", "XDG_RUNTIME_DIR", "USER"], str(tmp_path / place))
        command = [sys.executable, "-c", code, url]
        return subprocess.check_output(command, env=os.environ | variables, cwd=tmp_path / place).strip()

    urls = {"service": f"shared://{app}", "cron": f"shared://{app}/", "shell": f" shared://{app}?when_full=deny\n"}
    assert [allow_in(*each) for each in urls.items()] == [b"True", b"True", b"False"]
    assert directory.stat().st_mode & 0o777 == 0o700


@needs_root
@pytest.mark.parametrize("umask", [0, 0o177, 0o777])
def test_an_ordinary_user_needs_no_set_up_and_counts_alone(app, umask):
    def work():
        os.setuid(NOBODY)
        os.umask(umask)
        assert [allow(app) for _ in range(3)] == [True, True, False]

    assert allow(app)
    join(fork(work))


@pytest.mark.parametrize(
    "plant",
    [
        lambda directory: directory.chmod(0o777),
        lambda directory: directory.chmod(0o750),
        lambda directory: (directory.rmdir(), directory.symlink_to("/tmp")),
        pytest.param(lambda directory: os.chown(directory, NOBODY, -1), marks=needs_root),
    ],
    ids=["open to all", "open to a group", "a link", "another user's"],
)
def test_a_directory_that_is_not_private_is_refused(app, directory, plant):
    directory.mkdir(0o700)
    plant(directory)
    with pytest.raises(StoreError, match="another user's, is open to others"):
        allow(app)
    assert not list(directory.glob("*.fastlimit"))


def test_a_pod_restarts_on_a_volume_with_an_fs_group(app, directory):
    assert allow(app)
    directory.chmod(0o2770)
    only_file(directory).chmod(0o660)
    assert [allow(app), allow(app)] == [True, False]
    assert only_file(directory).stat().st_mode & 0o777 == 0o600


@pytest.mark.skipif(not shutil.which("systemd-tmpfiles"), reason="needs systemd-tmpfiles")
def test_systemds_cleaner_spares_the_files(app, directory):
    assert allow(app)
    (directory / "other").touch()
    subprocess.run(["systemd-tmpfiles", "--clean", "-"], input=f"e {directory} - - - 0\n", text=True, check=True)
    assert list(directory.iterdir()) == [only_file(directory)]


@pytest.mark.parametrize("word", ["..", "a:1", "a@b", "a b", "%2e%2e", "é", "x" * 65, "var/run/app", ""])
def test_anything_but_a_word_is_refused(word):
    with pytest.raises(ValueError, match="shared://"):
        allow(word)
