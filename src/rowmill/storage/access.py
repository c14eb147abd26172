"""Gives a staged file the owner, group, mode and POSIX ACL of the file that it replaces or extends."""

import errno
import os
import stat
import struct
from contextlib import suppress
from pathlib import Path

PRIVATE_MODE = 0o600
_ACL_ATTRIBUTE = "system.posix_acl_access"
# The layout of linux/posix_acl_xattr.h: a version, then a tag, permission bits and an id for each entry.
_ACL_HEADER_BYTES = 4
_ACL_ENTRY = struct.Struct("<HHI")
_ACL_GROUP_OBJ = 0x04


def copy_access(source: Path, destination: Path) -> None:
    """Copy what the process may set. If the group cannot be kept, no account gains access through the new one."""
    status = source.stat()
    mode = stat.S_IMODE(status.st_mode)
    acl = _read_acl(source)
    # Only root may set another owner, and only a member may set a group.
    for user_id, group_id in ((-1, status.st_gid), (status.st_uid, -1)):
        with suppress(OSError):
            os.chown(destination, user_id, group_id)
    if destination.stat().st_gid != status.st_gid:
        if acl:
            acl = _clear_owning_group(acl)
            mode &= ~stat.S_IRWXO
        else:
            common_bits = (mode >> 3) & mode & stat.S_IRWXO
            mode = (mode & stat.S_IRWXU) | common_bits << 3 | common_bits
    if acl:
        os.setxattr(destination, _ACL_ATTRIBUTE, acl)
    elif _read_acl(destination):  # It was inherited from the directory.
        os.removexattr(destination, _ACL_ATTRIBUTE)
    if stat.S_IMODE(destination.stat().st_mode) != mode:
        destination.chmod(mode)


def _read_acl(path: Path) -> bytes | None:
    try:
        return os.getxattr(path, _ACL_ATTRIBUTE) if hasattr(os, "getxattr") else None
    except OSError as error:
        if error.errno not in (errno.ENODATA, errno.EOPNOTSUPP):
            raise
        return None


def _clear_owning_group(acl: bytes) -> bytes:
    entries = [
        _ACL_ENTRY.pack(tag, 0 if tag == _ACL_GROUP_OBJ else permissions, account_id)
        for tag, permissions, account_id in _ACL_ENTRY.iter_unpack(acl[_ACL_HEADER_BYTES:])
    ]
    return acl[:_ACL_HEADER_BYTES] + b"".join(entries)
