"""Lets one thread of a head that runs as root open files with the rights of a team's Unix user."""

from __future__ import annotations

import ctypes
import os
import platform
import pwd
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from uniorch.core.errors import UniOrchError

# The C library's setgroups() would change every thread, so the kernel is called directly.
_SETGROUPS = {"x86_64": 116, "aarch64": 159, "riscv64": 159, "loongarch64": 159, "ppc64le": 81}.get(platform.machine())
_LIBC = ctypes.CDLL(None)


@dataclass(frozen=True)
class Account:
    uid: int
    gid: int
    groups: tuple[int, ...]


def account_of(unix_user: str) -> Account | None:
    """None if the team has no user, or if this process cannot act as that user."""
    if not unix_user:
        return None
    try:
        user = pwd.getpwnam(unix_user)
    except KeyError:
        return None
    if user.pw_uid != os.geteuid() and (os.geteuid() or _SETGROUPS is None):
        return None
    return Account(user.pw_uid, user.pw_gid, tuple(os.getgrouplist(unix_user, user.pw_gid)))


@contextmanager
def acting_as(account: Account | None) -> Iterator[None]:
    """For the calling thread alone, which must not be an event loop's. None stands for the head's own user."""
    if account is None or account.uid == os.geteuid():
        yield
        return
    groups = os.getgroups()
    try:
        if not _become(account.uid, account.gid, account.groups):
            raise UniOrchError("the head may not act as the team's Unix user; give it CAP_SETUID and CAP_SETGID")
        yield
    finally:
        _become(os.geteuid(), os.getegid(), groups)


def _become(uid: int, gid: int, groups: Sequence[int]) -> bool:
    failed = _LIBC.syscall(ctypes.c_long(_SETGROUPS or 0), len(groups), (ctypes.c_uint * len(groups))(*groups))
    _LIBC.setfsgid(gid)
    _LIBC.setfsuid(uid)
    # These two calls report no failure, but return the value that was in force.
    return not failed and (_LIBC.setfsgid(-1) & 0xFFFFFFFF, _LIBC.setfsuid(-1) & 0xFFFFFFFF) == (gid, uid)
