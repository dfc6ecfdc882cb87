"""Makes TLS certificates: the head's, under an authority of its own, and each agent's throwaway one."""

from __future__ import annotations

import datetime
import ipaddress
import os
from collections.abc import Sequence
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from uniorch.core.errors import InputError
from uniorch.core.formats.files import explained
from uniorch.rpc.state import AGENT_NAME, Identity, StateFolder

AUTHORITY_DAYS = 3650
SERVER_DAYS = 825  # Apple's systems refuse longer ones.

Key = ec.EllipticCurvePrivateKey


def make_head_certificates(state: StateFolder, hosts: Sequence[str]) -> None:
    """An authority that exists is kept, so a renewal changes nothing for clients."""
    names, folder = [_subject_name(host) for host in hosts], state.tls
    with explained(folder):
        folder.mkdir(mode=0o700, exist_ok=True)
        if not (folder / "ca-key.pem").exists():
            if (folder / "server.pem").exists():
                raise InputError(f"{folder}: holds a certificate from another authority; move it away first")
            key = _new_key()
            _write(folder, "ca", _identity(key, _issue("UniOrch authority", key, [], AUTHORITY_DAYS)))
        try:
            signer = serialization.load_pem_private_key((folder / "ca-key.pem").read_bytes(), None)
            authority = x509.load_pem_x509_certificate((folder / "ca.pem").read_bytes())
        except (ValueError, TypeError):
            signer = None
        if not isinstance(signer, ec.EllipticCurvePrivateKey):
            raise InputError(f"{folder}: its authority is damaged; restore it, or move the folder away")
        key = _new_key()
        _write(folder, "server", _identity(key, _issue("UniOrch head", key, names, SERVER_DAYS, (authority, signer))))


def agent_identity() -> Identity:
    """The agent hands the certificate to the head when it joins, and the key never leaves its memory."""
    key = _new_key()
    return _identity(key, _issue(AGENT_NAME, key, [x509.DNSName(AGENT_NAME)], AUTHORITY_DAYS))


def _new_key() -> Key:
    return ec.generate_private_key(ec.SECP256R1())


def _subject_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host.strip("[]")))
    except ValueError:
        pass
    try:
        name = host.encode("idna").decode().lower()
    except UnicodeError:
        name = ""
    if not name.replace(".", "").replace("-", "").replace("_", "").isalnum():
        raise InputError(f"--host: '{host:.80}' is neither a host name nor an IP address; leave out any port")
    return x509.DNSName(name)


def _issue(
    title: str,
    key: Key,
    names: Sequence[x509.GeneralName],
    days: int,
    issuer: tuple[x509.Certificate, Key] | None = None,
) -> x509.Certificate:
    """Without ``names`` it is an authority's, and without ``issuer`` it signs itself."""
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, title)])
    now, signer, authority = datetime.datetime.now(datetime.timezone.utc), issuer[1] if issuer else key, not names
    builder = (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(issuer[0].subject if issuer else subject)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - datetime.timedelta(days=1))  # Clocks differ.
        .not_valid_after(now + datetime.timedelta(days=days - 1))
        .add_extension(x509.BasicConstraints(ca=authority, path_length=0 if authority else None), critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), critical=False)
    )
    if authority:
        usage = x509.KeyUsage(False, False, False, False, False, True, True, False, False)  # Signs certificates only.
        builder = builder.add_extension(usage, critical=True)
    else:
        builder = builder.add_extension(x509.SubjectAlternativeName(names), critical=False)
        builder = builder.add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
    return builder.sign(signer, hashes.SHA256())


def _identity(key: Key, certificate: x509.Certificate) -> Identity:
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return Identity(private, certificate.public_bytes(pem))


def _write(folder: Path, name: str, identity: Identity) -> None:
    (folder / f"{name}.pem").write_bytes(identity.certificate)
    with os.fdopen(os.open(folder / f"{name}-key.pem", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        file.write(identity.key)
