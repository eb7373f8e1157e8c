"""Makes TLS certificates for the tests' own servers."""

import subprocess


def self_signed(directory, name="server"):
    """Make a certificate for 127.0.0.1, and return the paths of it and of its key."""
    cert_file, key_file = directory / f"{name}.pem", directory / f"{name}.key"
    command = ["openssl", "req", "-x509", "-nodes", "-days", "2", "-subj", f"/CN={name}"]
    command += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1"]
    command += ["-addext", "subjectAltName=IP:127.0.0.1", "-out", cert_file, "-keyout", key_file]
    subprocess.run(command, check=True, capture_output=True)
    return str(cert_file), str(key_file)
