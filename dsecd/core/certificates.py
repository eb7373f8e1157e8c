"""TLS for the node's HTTP listeners, none of which may go beyond loopback without it.

`prefix` is what a listener's keys start with in the configuration, such as "metrics_".
"""

import os
import ssl

from libdsec import checks
from libdsec.errors import InvalidArgument
from libdsec.sockets import is_loopback


def check_settings(prefix: str, host: str, cert_file: object, key_file: object) -> None:
    """Refuse a listener on `host` that needs TLS and lacks it, or has half of its settings."""
    if cert_file is None and key_file is None:
        if not is_loopback(host):
            raise InvalidArgument(
                f"{prefix}address is not loopback, so it needs TLS: "
                f"set {prefix}cert_file and {prefix}key_file"
            )
        return
    for name, path in (("cert_file", cert_file), ("key_file", key_file)):
        if path is None:
            raise InvalidArgument(f"{prefix}cert_file and {prefix}key_file must be set together")
        if not os.path.isabs(checks.text(prefix + name, path)):
            raise InvalidArgument(f"{prefix}{name} must be an absolute path, not {path!r}")


def server_context(
    prefix: str, cert_file: str | None, key_file: str | None
) -> ssl.SSLContext | None:
    """Load the certificate and its key, or return None if the listener has none."""
    if cert_file is None:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        # Without a password, OpenSSL would ask for one on the terminal.
        context.load_cert_chain(cert_file, key_file, password="")
    except OSError as error:
        raise InvalidArgument(
            f"{prefix}cert_file and {prefix}key_file must be a certificate and its unencrypted "
            f"key, in PEM; {cert_file} and {key_file} gave: {error}"
        ) from None
    return context
