"""The file of a join secret, which `dsecctl cluster secret` prints and `enroll` reads."""

import dataclasses
import datetime
import json
from pathlib import Path
from typing import Any, Self

from cryptography import x509

from libdsec import sockets
from libdsec.errors import InvalidArgument
from libdsec.versions import check_version

FORMAT = 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class JoinSecret:
    """All that a host needs to find a cluster, to trust it, and to be admitted as a node."""

    name: str
    coordinators: list[str]
    ca: str
    """The certificate of the cluster's authority, as PEM."""
    certificate_and_key: str = dataclasses.field(repr=False)
    """The secret itself, as PEM. The certificate has the role `tls.JOIN_SECRET`."""
    revocations: list[Any]
    """Those that had been signed when the secret was made."""

    @property
    def expires_at(self) -> datetime.datetime:
        return x509.load_pem_x509_certificate(self.certificate_and_key.encode()).not_valid_after_utc

    def as_text(self) -> str:
        """Return the file's content. It is one line, which is easy to put in a cloud's settings."""
        return json.dumps({"format": FORMAT, **dataclasses.asdict(self)})

    @classmethod
    def load(cls, file: Path) -> Self:
        """Read a secret's file, or raise InvalidArgument."""
        try:
            stored = json.loads(file.read_bytes())
            check_version(file, found=stored["format"], supported=FORMAT)
            secret = cls(
                name=stored["name"],
                coordinators=[
                    sockets.address_of(sockets.place_of(each)) for each in stored["coordinators"]
                ],
                ca=stored["ca"],
                certificate_and_key=stored["certificate_and_key"],
                revocations=list(stored["revocations"]),
            )
            for text in (secret.ca, secret.certificate_and_key):
                x509.load_pem_x509_certificate(text.encode())
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise InvalidArgument(
                f"{file} is not what `dsecctl cluster secret` prints: {cause}"
            ) from None
        return secret
