"""A cluster's own certificate authority. Its key never leaves the driver's memory."""

from __future__ import annotations

import datetime
import ipaddress
from collections.abc import Iterable
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

_CLOCK_SKEW = datetime.timedelta(days=7)
_LIFE = datetime.timedelta(days=3650)  # nothing trusts them once the cluster has closed
_PEM = serialization.Encoding.PEM


class Issued(NamedTuple):
    """A private key and its certificate, both as PEM."""

    key: str
    certificate: str


class Authority:
    """Issues certificates. Its own `certificate`, as PEM, is what verifies them."""

    def __init__(self, cluster_id: str) -> None:
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._name = _named(f"ray-on-spark {cluster_id}")
        only_signs_certificates = x509.KeyUsage(
            digital_signature=False,
            content_commitment=False,
            key_encipherment=False,
            data_encipherment=False,
            key_agreement=False,
            key_cert_sign=True,
            crl_sign=False,
            encipher_only=False,
            decipher_only=False,
        )
        self.certificate = self._sign(
            self._draft(self._name, self._key)
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .add_extension(only_signs_certificates, critical=True)
        )

    def issue(self, hosts: Iterable[str]) -> Issued:
        """Makes a certificate for a server or client with these host names and addresses."""
        key = ec.generate_private_key(ec.SECP256R1())
        names = [_alternative_name(it) for it in hosts if it.isascii()]
        uses = [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
        signer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key())
        certificate = self._sign(
            self._draft(_named("ray-on-spark node"), key)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(x509.SubjectAlternativeName(names), critical=False)
            .add_extension(x509.ExtendedKeyUsage(uses), critical=False)
            .add_extension(signer, critical=False)
        )
        plain = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        return Issued(key.private_bytes(_PEM, *plain).decode(), certificate)

    def _draft(self, name: x509.Name, key: ec.EllipticCurvePrivateKey) -> x509.CertificateBuilder:
        now = datetime.datetime.now(datetime.timezone.utc)
        return x509.CertificateBuilder(
            issuer_name=self._name,
            subject_name=name,
            public_key=key.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=now - _CLOCK_SKEW,
            not_valid_after=now + _LIFE,
        ).add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)

    def _sign(self, draft: x509.CertificateBuilder) -> str:
        return draft.sign(self._key, hashes.SHA256()).public_bytes(_PEM).decode()


def addresses_in(certificate: str) -> list[str]:
    """The addresses for which a PEM certificate is valid. Raises ValueError for other text."""
    extensions = x509.load_pem_x509_certificate(certificate.encode()).extensions
    try:
        names = extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    except x509.ExtensionNotFound:
        return []
    # Ray's own examples give addresses as DNS names, which gRPC accepts.
    found = [*names.get_values_for_type(x509.IPAddress), *names.get_values_for_type(x509.DNSName)]
    return [str(it) for it in found]


def _named(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _alternative_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host.strip("[]").partition("%")[0]))
    except ValueError:
        return x509.DNSName(host)
