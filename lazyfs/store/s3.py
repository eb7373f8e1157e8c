"""A store in an S3 bucket."""

import contextlib
import errno
import os
import re
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from dsec.lazyfs.store.objects import Listed
from dsec.lazyfs.store.s3_credentials import CredentialChain
from libdsec.errors import InvalidArgument, Unsupported

_OPTIONS = ("endpoint", "region", "credentials")
_CREDENTIALS = ("AWS_ACCESS_KEY_ID", "AWS_WEB_IDENTITY_TOKEN_FILE")
_TIMEOUT = timedelta(seconds=30)


def parse_url(name: str, rest: str) -> tuple[str, str, dict[str, str]]:
    """Return the bucket, the prefix and the options of what follows `s3://`."""
    path, _, query = rest.partition("?")
    bucket, _, prefix = path.partition("/")
    if not re.fullmatch(r"[\w.-]+", bucket, re.ASCII):  # not quoted, since it may hold a secret
        raise InvalidArgument(f"{name} must be s3://BUCKET/PREFIX, with no user, password or port")
    prefix = prefix.strip("/")
    if prefix and not all(re.fullmatch(r"(?!\.+$)[\w.=+-]+", p, re.A) for p in prefix.split("/")):
        raise InvalidArgument(f"{name} has the prefix {prefix!r}; use letters, digits and ._=+-")
    options = dict(parse_qsl(query, keep_blank_values=True))
    if unknown := options.keys() - _OPTIONS:
        raise InvalidArgument(f"{name} has the option {min(unknown)!r}; there are {_OPTIONS}")
    if options.get("credentials", "instance") != "instance":
        raise InvalidArgument(f"in {name}, credentials can only be `instance`")
    if "endpoint" in options:
        with contextlib.suppress(ValueError):
            url = urlsplit(options["endpoint"])
            if url.scheme in ("http", "https") and url.hostname and url.port != 0:
                is_plain = re.fullmatch(r"[\w.:/\[\]-]+", options["endpoint"], re.ASCII)
                if is_plain:
                    return bucket, prefix, options
        raise InvalidArgument(f"in {name}, endpoint must be http://HOST:PORT or https://HOST")
    return bucket, prefix, options


class Bucket:
    """Keeps a store's objects under a prefix of an S3 bucket."""

    stale_s = 0.0
    least_read_bytes = 0

    def __init__(self, rest: str) -> None:
        try:
            from obstore import exceptions, store
        except ImportError:
            raise Unsupported(
                "an s3:// store needs the `node` extra: pip install '.[node]'"
            ) from None
        bucket, prefix, options = parse_url("the store", rest)
        provider = None
        # The client itself renews a web identity's credentials, and an instance's.
        if not options.pop("credentials", None) and not any(map(os.environ.get, _CREDENTIALS)):
            provider = CredentialChain()
            if provider.region:
                options.setdefault("region", provider.region)
        self._errors = exceptions
        if "endpoint" in options:  # which the variable of this name would override
            options["aws_endpoint_url_s3"] = options["endpoint"]
        config = {**options, "disable_bulk_delete": True}  # not all servers have it

        def client(**timeouts: timedelta) -> store.S3Store:
            settings: dict[str, Any] = {
                "config": config,
                "credential_provider": provider,
                "client_options": {"allow_http": True, "connect_timeout": _TIMEOUT, **timeouts},
                "retry_config": {"max_retries": 0},  # callers retry, each to its own deadline
            }
            return store.S3Store(bucket, prefix=prefix or None, **settings)

        try:
            self._store = client(read_timeout=_TIMEOUT, timeout=20 * _TIMEOUT)
            self._for_packs = client(timeout=20 * _TIMEOUT)  # a read timeout spans the upload
        except exceptions.BaseError as error:
            raise InvalidArgument(f"the store's settings: {_brief(error)}") from None

    @contextlib.contextmanager
    def _as_os_errors(self, key: str) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError as error:
            if "NoSuchBucket" in str(error):
                raise PermissionError(errno.EACCES, _brief(error)) from None
            raise FileNotFoundError(errno.ENOENT, "the bucket has no such object", key) from None
        except (self._errors.BaseError, ValueError) as error:
            cause = _brief(error)
            refusals = (self._errors.PermissionDeniedError, self._errors.UnauthenticatedError)
            if isinstance(error, refusals) or re.search("403 Forbidden|NoSuchBucket", cause):
                raise PermissionError(errno.EACCES, cause) from None
            raise OSError(errno.EIO, cause) from None

    def is_empty(self) -> bool:
        with self._as_os_errors(""):
            # A directory that was made in a console is an object with no name.
            return not any(each["path"] for page in self._store.list(chunk_size=2) for each in page)

    def read(self, key: str, start: int = 0, size: int | None = None) -> bytes:
        with self._as_os_errors(key):
            if size is None:
                return self._store.get(key).bytes().to_bytes()[start:]
            return self._store.get_range(key, start=start, length=size).to_bytes()

    def write(self, key: str, data: bytes, *, durable: bool = True) -> None:
        with self._as_os_errors(key):
            client = self._for_packs if len(data) > 1 << 20 else self._store
            client.put(key, data, use_multipart=False)

    def remove(self, key: str) -> None:
        with contextlib.suppress(FileNotFoundError), self._as_os_errors(key):
            self._store.delete(key)

    def exists(self, key: str) -> bool:
        with contextlib.suppress(FileNotFoundError), self._as_os_errors(key):
            self._store.head(key)
            return True
        return False

    def names(self, directory: str, after: str) -> Iterator[str]:
        for each in self._list(directory, f"{directory}/{after}" if after else None):
            yield each.key.removeprefix(f"{directory}/")

    def list(self, directory: str) -> Iterator[Listed]:
        return self._list(directory, None)

    def _list(self, directory: str, last: str | None) -> Iterator[Listed]:
        failures = 0
        while True:
            try:
                with self._as_os_errors(directory):
                    for page in self._store.list(directory, offset=last, chunk_size=1000):
                        for each in page:
                            last = each["path"]
                            failures = 0
                            yield Listed(last, each["size"], each["last_modified"].timestamp())
                return
            except OSError:
                if last is None or (failures := failures + 1) > 5:
                    raise
                time.sleep(0.1 * 2**failures)  # a long listing goes on from where it was


def _brief(error: Exception) -> str:
    """Shorten the client's message, which ends in a dump of its state, to the useful parts."""
    message, _, dump = str(error).partition("\n\nDebug source:")
    cause = re.findall(r'message: "([^"]+)"', dump)
    return " ".join([*message.split(), *(f"({each})" for each in cause[-1:])])[:600]
