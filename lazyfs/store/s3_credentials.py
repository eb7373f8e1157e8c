"""Finds credentials for S3 where AWS's own tools do."""

import datetime
import os
from typing import Any

from libdsec.errors import InvalidArgument

_STATED_LIFE = datetime.timedelta(minutes=6)
"""The S3 client asks again 5 minutes before the end. botocore renews 10 minutes before the true
one, so the client never has credentials that have expired."""


class CredentialChain:
    """Gives the S3 client the credentials of a profile, a container or an instance."""

    def __init__(self) -> None:
        # These take a fifth of a second to import, and most stores do without them.
        import botocore.exceptions
        import botocore.session

        self._session = botocore.session.get_session()
        self.region: str | None = os.environ.get("AWS_REGION")
        try:
            self.region = self.region or self._session.get_config_variable("region")
        except botocore.exceptions.BotoCoreError as error:
            raise InvalidArgument(f"the AWS settings for the store: {error}") from None

    def __call__(self) -> dict[str, Any]:
        """Return the present credentials. This blocks, and the client calls it in a thread."""
        if (found := self._session.get_credentials()) is None:
            raise PermissionError(
                "no credentials were found; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or "
                "AWS_PROFILE, in dsecd's environment"
            )
        frozen = found.get_frozen_credentials()
        return {
            "access_key_id": frozen.access_key,
            "secret_access_key": frozen.secret_key,
            "token": frozen.token,
            "expires_at": datetime.datetime.now(datetime.UTC) + _STATED_LIFE,
        }
