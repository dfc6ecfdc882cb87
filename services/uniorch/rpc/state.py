"""The state folder, through which the services on a machine share their token and find each other."""

from __future__ import annotations

import fcntl
import os
import secrets
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from uniorch.core.errors import AuthenticationError, InputError, UnavailableError, UniOrchError
from uniorch.core.formats.files import explained, read_text, write_text

TOKEN_VARIABLE = "UNIORCH_TOKEN"
CA_VARIABLE = "UNIORCH_CA"
MIN_TOKEN_CHARACTERS = 16
# The name in every agent's certificate. The head accepts only the very certificate that the agent joined with.
AGENT_NAME = "uniorch-agent"


class Identity(NamedTuple):
    """A TLS certificate and its key. Both in PEM."""

    key: bytes
    certificate: bytes


def checked_token(token: str) -> str:
    if not (token.strip().isascii() and token.strip().isprintable()):
        raise AuthenticationError("the token holds characters that no token has; copy it again")
    return token.strip()


def read_token(path: Path) -> str:
    with explained(path):
        if path.stat().st_mode & 0o077:
            raise InputError(f"{path}: other users can read this token; run chmod 600 on it")
    token = read_text(path).strip()
    if len(token) < MIN_TOKEN_CHARACTERS or not (token.isascii() and token.isprintable()):
        raise InputError(f"{path}: should hold only a token, of {MIN_TOKEN_CHARACTERS} or more ASCII characters")
    return token


def read_certificate(path: Path) -> bytes:
    text = read_text(path)
    if "-----BEGIN CERTIFICATE-----" not in text:
        raise InputError(f"{path}: is not a certificate; use tls/ca.pem from the head's state folder")
    return text.encode()


@dataclass(frozen=True)
class StateFolder:
    """The folder of a machine's token, certificates and service addresses.

    ``addresses`` names services that run elsewhere; any other is looked up in the folder.

    An agent that joins another machine's head has that head's ``join_token``, and its authority in ``ca``.
    """

    path: Path
    addresses: Mapping[str, str] = field(default_factory=dict)
    join_token: str = field(default="", repr=False)
    ca: bytes | None = None

    @property
    def tls(self) -> Path:
        return self.path / "tls"

    def authority(self) -> bytes | None:
        """None stands for the system's authorities."""
        return self.ca or (read_certificate(self.tls / "ca.pem") if (self.tls / "ca.pem").exists() else None)

    def identity(self) -> Identity | None:
        if not (self.tls / "server.pem").exists():
            return None
        return Identity(read_text(self.tls / "server-key.pem").encode(), read_certificate(self.tls / "server.pem"))

    def create(self) -> None:
        """Makes the folder and its token, both for the owner only. Several services may do so at once."""
        with explained(self.path):
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            if (self.path / "token").exists():  # The disk may be full.
                return
            with tempfile.NamedTemporaryFile("w", dir=self.path) as file, suppress(FileExistsError):
                file.write(secrets.token_urlsafe(32) + "\n")
                file.flush()
                os.link(file.name, self.path / "token")

    def token(self) -> str:
        path = self.path / "token"
        if not path.exists():
            raise AuthenticationError(f"{path}: no token; run 'uniorch serve', or set {TOKEN_VARIABLE}")
        return read_token(path)

    def address(self, service: str) -> str:
        try:
            return self.addresses.get(service) or (self.path / f"{service}.address").read_text().strip()
        except FileNotFoundError:
            raise UnavailableError(
                f"no {service} service runs with the state folder {self.path}; start 'uniorch serve {service}'"
            ) from None

    def lock_of(self, service: str) -> Path:
        return self.path / f"{service}.lock"

    @contextmanager
    def exclusive(self, service: str) -> Iterator[None]:
        with self.lock_of(service).open("ab") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UniOrchError(
                    f"another {service} service already uses {self.path}; stop it, or choose another --state"
                ) from None
            yield

    @contextmanager
    def announced(self, service: str, address: str) -> Iterator[None]:
        path = self.path / f"{service}.address"
        with explained(path):
            write_text(path, address + "\n")
        try:
            yield
        finally:
            path.unlink(missing_ok=True)
