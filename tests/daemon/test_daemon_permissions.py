"""File permissions are the boundary: a group shares a pool, and nobody can plant one."""

import os
import stat
import sys
from pathlib import Path

import pytest
from daemons import Daemon, invoke, run_cli

import shmcache
from shmcache._pool.location import Location
from shmcache.cli.size import _running_size

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other users")
GROUP, ALICE, BOB, CAROL = 61000, 61001, 61002, 61003

# Stands in front of `python -m shmcache`. The other user may be unable to read this Python, so
# everything is imported first.
BECOME = """
import os, resource, sys
import shmcache.cli.clear, shmcache.cli.daemon, shmcache.cli.destroy
uid, groups = int(sys.argv[1]), [int(gid) for gid in sys.argv[2].split()]
resource.setrlimit(resource.RLIMIT_MEMLOCK, (0, 0))
os.setgroups(groups), os.setgid(uid), os.setuid(uid), os.umask(0o077)
shmcache.cli.main(sys.argv[6:])
"""


def user(uid, *groups):
    return [sys.executable, "-c", BECOME, str(uid), " ".join(map(str, groups))]


def mode(pool):
    return stat.S_IMODE(Location.of(pool).look().st_mode)


def test_pool_is_private_unless_a_group_is_given(pool_name):
    with Daemon(pool_name, "--group", os.getegid()):
        assert mode(pool_name) == 0o660
    with Daemon(pool_name):
        assert mode(pool_name) == 0o600


@needs_root
def test_two_users_of_the_group_share_the_pool_and_a_third_is_refused(pool_name):
    with Daemon(pool_name, "--group", GROUP, prefix=user(ALICE, GROUP)):
        assert run_cli("clear", "--pool", pool_name, prefix=user(BOB, GROUP)).returncode == 0
        refused = run_cli("clear", "--pool", pool_name, prefix=user(CAROL))
        assert refused.returncode == 1
        assert f"group {GROUP}, which user {CAROL} is not in" in refused.stderr
    with Daemon(pool_name, "--group", GROUP, "--rm", prefix=user(BOB, GROUP)) as daemon:
        assert "adopted" in daemon.stdout
        assert daemon.stop() == 1
        assert f"sudo shmcache destroy --pool {pool_name}" in daemon.log


@needs_root
def test_group_that_the_user_is_not_in_is_refused_and_leaves_no_file(pool_name):
    flags = ("--pool", pool_name, "--size", "16MiB", "--group", GROUP)
    done = run_cli("daemon", *flags, prefix=user(CAROL))
    assert done.returncode == 1
    assert "must be in that group" in done.stderr
    assert Location.of(pool_name).look() is None


def assert_refused(pool, cause, doctor_status=1):
    for way_in in (shmcache.attach, shmcache.destroy, lambda p: shmcache.create(p, size="16MiB")):
        with pytest.raises(shmcache.PoolInvalid, match=cause):
            way_in(pool)
    assert invoke("doctor", "--pool", pool).exit_code == doctor_status


@pytest.mark.parametrize("target", ["empty", "missing"])
def test_planted_link_is_never_followed(pool_name, tmp_path, target):
    (tmp_path / "empty").touch()
    path = Location.of(pool_name).path
    os.symlink(tmp_path / target, path)
    assert_refused(pool_name, "symbolic link")
    assert_refused(path, "symbolic link")
    assert [(file.name, file.stat().st_size) for file in tmp_path.iterdir()] == [("empty", 0)]


def test_a_folder_given_as_the_pool_is_answered_with_a_file_in_it(tmp_path):
    with pytest.raises(shmcache.PoolInvalid, match=f"Name a file in it: {tmp_path}/shmcache"):
        shmcache.create(tmp_path, size="16MiB")


def test_planted_pipe_blocks_nobody(pool_name):
    os.mkfifo(Location.of(pool_name).path)
    assert_refused(pool_name, "not a regular file")


@needs_root
@pytest.mark.parametrize(("permissions", "gid"), [(0o600, 0), (0o666, 0), (0o660, GROUP)])
def test_root_administers_a_pool_that_its_engines_refuse(pool_name, permissions, gid):
    path = Location.of(pool_name).path
    shmcache.create(pool_name, size="16MiB").close()
    os.chown(path, CAROL, gid)
    os.chmod(path, permissions)
    assert_refused(pool_name, f"belongs to user {CAROL}", doctor_status=permissions == 0o666)
    assert "would refuse it" in invoke("doctor", "--pool", pool_name, "--json").stdout
    assert _running_size(Location.of(pool_name)) == [16 << 20]
    for command in ("stats", "check", "clear", "destroy"):
        assert invoke(command, "--pool", pool_name).exit_code == 0
    assert Location.of(pool_name).look() is None


@needs_root
def test_pool_of_another_user_makes_root_write_only_in_that_users_folders(pool_name, tmp_path):
    with Daemon(pool_name, "--disk", tmp_path, "--disk-size", "8MiB"):
        os.chown(Location.of(pool_name).path, CAROL, CAROL)
    for owner, files in ((ALICE, 0), (CAROL, 1)):
        os.chown(tmp_path / "marks", owner, owner)
        invoke("clear", "--pool", pool_name)
        assert len(list(tmp_path.glob("cleared-*"))) == files


@needs_root
def test_daemon_leaves_an_empty_file_of_another_user_alone(pool_name):
    path = Path(Location.of(pool_name).path)
    path.touch()
    path.chmod(0o666)
    os.chown(path, CAROL, CAROL)
    done = run_cli("daemon", "--pool", pool_name, "--size", "16MiB")
    assert done.returncode == 1
    assert f"belongs to user {CAROL}" in done.stderr
    assert path.stat().st_size == 0
