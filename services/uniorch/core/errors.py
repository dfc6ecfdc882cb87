"""Errors whose message is written for the user and is shown without a traceback."""

from __future__ import annotations

import difflib
from collections.abc import Iterable


class UniOrchError(Exception):
    """Something failed, and the message says what and how to mend it."""

    exit_status = 1


class InputError(UniOrchError):
    """A file, flag or request is wrong. The message names the place and the remedy."""

    exit_status = 2


class SettingError(InputError, ValueError):
    """A setting in the environment is wrong. The message names it and the remedy."""


class NotFoundError(InputError):
    """The request names a job or node that does not exist."""


class AuthenticationError(UniOrchError):
    """The call carried no valid token."""


class PermissionDeniedError(UniOrchError):
    """The token is valid, but does not allow this."""


class UnavailableError(UniOrchError):
    """A service cannot be reached."""


class LimitError(UniOrchError):
    """A stated limit of size or rate was exceeded."""


class StaleAttemptError(UniOrchError):
    """The message belongs to an attempt that a later one has replaced."""


def suggest(word: str, known: Iterable[str]) -> str:
    """The remedy for a name that is not among the known ones."""
    names = sorted(known)
    close = difflib.get_close_matches(word.lower(), names, n=1)
    return f"did you mean '{close[0]}'?" if close else f"use one of: {', '.join(names)}"
