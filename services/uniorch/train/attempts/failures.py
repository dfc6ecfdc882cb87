"""Turns the exception that ended an attempt into what the head needs to know of it. It does not import torch."""

from __future__ import annotations

import errno
import traceback

from uniorch.core.errors import InputError, StaleAttemptError, UnavailableError, UniOrchError
from uniorch.core.worker_protocol import Failure
from uniorch.tccl.errors import TcclError

_DEVICE_FAULTS = ("CUDA error", "HIP error", "NCCL error", "HCCL error", "NPU error", "ECC error")
# Those of a disk, a network file system or a machine under strain, which another try may not meet.
_PASSING_ERRORS = {
    *(errno.EIO, errno.ESTALE, errno.EAGAIN, errno.EBUSY, errno.EINTR, errno.ENOLCK, errno.ENFILE, errno.ENOMEM),
    *(errno.ENOSPC, errno.EDQUOT, errno.ETIMEDOUT, errno.ENOTCONN, errno.ECONNRESET, errno.ECONNABORTED),
    *(errno.ECONNREFUSED, errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ENETDOWN, errno.ENETUNREACH),
}


def describe(error: Exception, rank: int | None) -> Failure:
    """Only a fault in the code, ours or a factory's, gets a traceback. A standby has no ``rank``."""
    who = "a standby" if rank is None else f"rank {rank}"
    cause: BaseException = error
    while not isinstance(cause, UniOrchError) and cause.__cause__:  # Torch's pipeline wraps what a stage raises.
        cause = cause.__cause__
    if isinstance(cause, TcclError):
        return Failure(f"{who}: {cause}", secondary=True, transient=True, blamed=cause.ranks)
    if isinstance(cause, StaleAttemptError):
        return Failure(f"{who}: {cause}", secondary=True, transient=True)
    if (passing := _passing_error(cause)) is not None:
        return Failure(f"{who}: {_of_file(passing)}", transient=True)
    if isinstance(cause, UniOrchError):
        return Failure(
            str(cause), bad_input=isinstance(cause, InputError), transient=isinstance(cause, UnavailableError)
        )
    if isinstance(cause, MemoryError) or "out of memory" in str(cause) or "can't allocate memory" in str(cause):
        return Failure(f"{who} ran out of memory; lower microbatch_size or --batch-size, or set recompute to full")
    if isinstance(cause, OSError) and cause.strerror:
        return Failure(f"{who}: {_of_file(cause)}")
    traceback.print_exception(error)
    hardware = any(sign in str(cause) for sign in _DEVICE_FAULTS)
    return Failure(f"{who}: {type(cause).__name__}: {cause!s:.1000}", transient=hardware)


def _passing_error(error: BaseException) -> OSError | None:
    """Also one that was taken for bad input, as when a model's file could not be read."""
    behind: BaseException | None = error
    while isinstance(behind, InputError):
        behind = behind.__context__
    if isinstance(behind, OSError) and behind.errno in _PASSING_ERRORS:
        return behind
    return behind if behind is error and isinstance(behind, TimeoutError | ConnectionError) else None


def _of_file(error: OSError) -> str:
    return f"{error.filename or 'input or output'}: {error.strerror or error}"
