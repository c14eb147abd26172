"""Replaced files keep their access rights, and a state is locked through a regular file."""

import fcntl
import os
import stat
import struct
from contextlib import contextmanager
from pathlib import Path

import pytest

import rowmill as rm
from rowmill.storage.access import copy_access
from rowmill.storage.state import InUseError, State, read_committed
from tests.helpers import save

pytestmark = pytest.mark.usefixtures("working_directory")
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other accounts")
OWNER_ID = 61001
GROUP_ID = 61002
OTHER_ID = 61003
ACCESS_ACL = "system.posix_acl_access"


def pack_acl(group_permissions):
    """The owner may write, and OTHER_ID may read."""
    entries = [(0x01, 6, -1), (0x02, 4, OTHER_ID), (0x04, group_permissions, -1), (0x10, 4, -1), (0x20, 0, -1)]
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)


def set_acl(path, attribute, acl):
    try:
        os.setxattr(path, attribute, acl)
    except OSError:
        pytest.skip("the file system has no POSIX ACLs")


def read_access(path):
    status = Path(path).stat()
    acl = os.getxattr(path, ACCESS_ACL) if ACCESS_ACL in os.listxattr(path) else None
    return status.st_uid, status.st_gid, stat.S_IMODE(status.st_mode), acl


@contextmanager
def act_as(user_id):
    os.setegid(user_id)
    os.seteuid(user_id)
    try:
        yield
    finally:
        os.seteuid(0)
        os.setegid(0)


@pytest.mark.parametrize("has_acl", [False, True])
@pytest.mark.parametrize(("path", "options"), [("a.csv", {}), ("a.csv", {"backup": True}), ("{v}.csv", {})])
def test_replaced_file_keeps_owner_group_mode_and_acl(path, options, has_acl):
    Path(save("a.csv", "v\nold\n")).chmod(0o640)
    if os.geteuid() == 0:
        os.chown("a.csv", OWNER_ID, GROUP_ID)
    if has_acl:
        set_acl("a.csv", ACCESS_ACL, pack_acl(0))
    Path(save("a.csv.bak", "v\nolder\n")).chmod(0o666)
    set_acl(".", "system.posix_acl_default", pack_acl(4))
    expected = read_access("a.csv")
    rm.Pusher().always(rm.write(path, **options)).push([{"v": "a"}])
    assert Path("a.csv").read_text() == "v\na\n"
    assert read_access("a.csv") == expected
    assert not options or read_access("a.csv.bak") == expected


@pytest.mark.parametrize(("path", "append"), [("a.csv", False), ("a.csv", True), ("{v}.csv", True)])
def test_rows_for_private_file_are_staged_privately(path, append):
    modes = []

    class Probe(rm.Writer):
        def write(self, rows):
            pass

        def commit(self, delivery):
            files = [file for file in Path().rglob("*") if file.is_file() and b"secret" in file.read_bytes()]
            modes.extend(stat.S_IMODE(file.stat().st_mode) for file in files)

    Path(save("a.csv", "v,w\na,old\n")).chmod(0o600)
    rm.Pusher().always(rm.write(path, append=append), rm.write(Probe())).push([{"v": "a", "w": "secret"}])
    assert modes == [0o600]


@needs_root
@pytest.mark.parametrize(("acl", "expected"), [(None, (0o600, None)), (pack_acl(4), (0o640, pack_acl(0)))])
def test_group_that_cannot_be_kept_gives_no_access_to_the_new_group(working_directory, acl, expected):
    working_directory.chmod(0o777)
    Path(save("old", "")).chmod(0o640)
    os.chown("old", OWNER_ID, GROUP_ID)
    if acl:
        set_acl("old", ACCESS_ACL, acl)
    with act_as(OWNER_ID):
        copy_access(Path("old"), Path(save("new", "")))
    assert read_access("new") == (OWNER_ID, OWNER_ID, *expected)


def test_state_is_locked_where_directory_locks_are_not_shared(monkeypatch):
    flock = fcntl.flock

    def lock_like_nfs(descriptor, operation):
        if stat.S_ISREG(os.fstat(descriptor).st_mode):
            assert fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY
            flock(descriptor, operation)

    monkeypatch.setattr(fcntl, "flock", lock_like_nfs)
    with State(Path("parent/state")), pytest.raises(InUseError):
        State(Path("parent/state"))
    assert not list(Path().iterdir())


@needs_root
def test_read_only_state_can_be_opened(monkeypatch, working_directory):
    rm.Pusher().always(rm.changes("state", key="k")).push([{"k": 1}])
    working_directory.chmod(0o755)
    monkeypatch.setattr(Path, "resolve", lambda path: path)  # The account cannot traverse pytest's directories.
    with act_as(OTHER_ID), State(Path("state")) as state:
        assert state.manifest == read_committed(Path("state"))
        assert state.manifest.commit == 1
