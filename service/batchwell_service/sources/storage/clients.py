"""Makes the client for a URL, with the credentials that the provider's own tools would use."""

import os
from datetime import timedelta
from pathlib import Path
from typing import Any

from obstore.store import GCSStore, HTTPStore, S3Store

from batchwell._errors import InvalidInput

Client = S3Store | GCSStore | HTTPStore

# Brief, since workers and then the gateway try again too.
_RETRIES: Any = {
    "max_retries": 4,
    "retry_timeout": timedelta(seconds=15),
    "backoff": {"init_backoff": timedelta(milliseconds=50), "max_backoff": timedelta(seconds=2)},
}
# A stalled read ends well before a worker's sample_timeout; a slow one may go on.
_CONNECTION: Any = {"connect_timeout": "5s", "read_timeout": "15s", "timeout": "10m"}


def connect(url: str) -> tuple[Client, str]:
    """The client, and what comes before each name that it is asked for. Sends nothing."""
    scheme, _, rest = url.partition("://")
    settings = {"retry_config": _RETRIES, "client_options": _CONNECTION | {"allow_http": True}}
    if scheme in ("http", "https"):
        address, mark, query = url.partition("?")
        settings["client_options"]["allow_http"] = scheme == "http"
        return HTTPStore(address.rstrip("/") + mark + query, **settings), ""
    bucket, _, folder = rest.partition("/")
    if not bucket:
        raise InvalidInput(f"{url} names no bucket; correct the option 'path'")
    prefix = "".join(f"{part}/" for part in folder.split("/") if part)
    if scheme == "gs":
        return GCSStore(bucket, **settings), prefix
    return S3Store(bucket, **settings, **_aws_profile()), prefix


def _aws_profile() -> dict[str, Any]:
    """The client reads the environment and machine roles itself, but not ~/.aws."""
    files = (
        os.environ.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"),
        os.environ.get("AWS_CONFIG_FILE", "~/.aws/config"),
    )
    is_public = os.environ.get("AWS_SKIP_SIGNATURE", "").lower() in ("1", "true", "yes", "on")
    if is_public or os.environ.get("AWS_ACCESS_KEY_ID"):
        return {}
    if not any(Path(file).expanduser().is_file() for file in files):
        return {}
    import boto3
    import botocore.exceptions
    import botocore.session
    from obstore.auth.boto3 import Boto3CredentialProvider

    try:
        core = botocore.session.get_session()
        endpoint = core.get_scoped_config().get("endpoint_url")
        provider = Boto3CredentialProvider(boto3.Session(botocore_session=core))
    except (botocore.exceptions.BotoCoreError, ValueError) as error:
        raise InvalidInput(
            f"the AWS profile gives no credentials ({error}); correct AWS_PROFILE, or set "
            "AWS_SKIP_SIGNATURE=true for a public bucket"
        ) from None
    is_overridden = any(name.startswith("AWS_ENDPOINT") for name in os.environ)
    chosen = {"endpoint": endpoint} if endpoint and not is_overridden else {}
    return {"credential_provider": provider, **chosen}
