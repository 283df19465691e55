"""A bucket in S3, with the endpoint, region and credentials that the AWS CLI would use."""

import functools
import hashlib
import hmac
import math
import os
import threading
import time
from typing import Any
from urllib.parse import urlsplit

import botocore.session
from botocore import UNSIGNED, exceptions
from botocore.config import Config
from botocore.credentials import RefreshableCredentials
from botocore.loaders import create_loader

from batchwell.wire.errors import InvalidInput
from batchwell_service.data.storage.endpoint import Endpoint, is_set

# Near their end botocore fetches new keys at every call, so it isn't asked for each request.
_HOLD_SECONDS, _LEAST_HOLD_SECONDS = 30, 1
_ALGORITHM = "AWS4-HMAC-SHA256"
_SERVICE_MODELS = create_loader()  # shared, since each session would parse megabytes again


class AwsEndpoint(Endpoint):
    advice = "check the credentials and the region"

    def __init__(self, bucket: str) -> None:
        try:
            session = _session(makes_calls=False)
            client = session.create_client("s3", config=Config(signature_version=UNSIGNED))
        except (exceptions.BotoCoreError, ValueError) as error:
            raise InvalidInput(
                f"the AWS settings are wrong ({error}); correct ~/.aws or the AWS_ variables"
            ) from None
        url = client.meta.endpoint_url.rstrip("/")
        is_virtual = (client.meta.config.s3 or {}).get("addressing_style") == "virtual"
        super().__init__(url.replace("://", f"://{bucket}.") if is_virtual else f"{url}/{bucket}")
        self.authorities = session.get_config_variable("ca_bundle")
        self._region = session.get_config_variable("region") or "us-east-1"
        self._is_public = is_set("AWS_SKIP_SIGNATURE")
        self._lock = threading.Lock()
        self._credentials: Any = None
        self._keys: Any = None
        self._found_at = self._asked_at = -math.inf

    def authorize(self, method: str, url: str, body: bytes = b"") -> dict[str, str]:
        """Signature version 4. botocore's signer would take a third of a read's CPU time."""
        if self._is_public:
            return {}
        keys, now = self._current_keys(), time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        parts, scope = urlsplit(url), f"{now[:8]}/{self._region}/s3/aws4_request"
        port = ":443" if parts.scheme == "https" else ":80"
        host = parts.netloc.rpartition("@")[2].lower().removesuffix(port)
        digest = hashlib.sha256(body).hexdigest()
        headers = {"host": host, "x-amz-content-sha256": digest, "x-amz-date": now}
        if keys.token:
            headers["x-amz-security-token"] = keys.token.strip()
        pairs = sorted(pair.partition("=") for pair in parts.query.split("&") if pair)
        query, names = "&".join(f"{key}={value}" for key, _, value in pairs), ";".join(headers)
        lines = "".join(f"{name}:{value}\n" for name, value in headers.items())
        request = "\n".join([method, parts.path, query, lines, names, digest])
        text = f"{_ALGORITHM}\n{now}\n{scope}\n{hashlib.sha256(request.encode()).hexdigest()}"
        signature = hmac.digest(_signing_key(keys.secret_key, scope), text.encode(), "sha256")
        headers["Authorization"] = (
            f"{_ALGORITHM} Credential={keys.access_key}/{scope}, SignedHeaders={names}, "
            f"Signature={signature.hex()}"
        )
        return headers

    def renew(self) -> bool:
        """Login tools write new keys into ~/.aws, which botocore reads only once."""
        with self._lock:
            if time.monotonic() - self._found_at >= _LEAST_HOLD_SECONDS:
                self._credentials, self._asked_at = None, -math.inf
        return not self._is_public

    def _current_keys(self) -> Any:
        with self._lock:
            held = self._credentials
            ends_soon = isinstance(held, RefreshableCredentials) and held.refresh_needed(60)
            age = time.monotonic() - self._asked_at
            if age >= (_LEAST_HOLD_SECONDS if ends_soon else _HOLD_SECONDS):
                self._keys, self._asked_at = self._fetch_keys(), time.monotonic()
            return self._keys

    def _fetch_keys(self) -> Any:
        try:
            if self._credentials is None:
                self._credentials, self._found_at = _session().get_credentials(), time.monotonic()
            if self._credentials is None:
                raise exceptions.NoCredentialsError
            return self._credentials.get_frozen_credentials()
        except (exceptions.ConnectionError, exceptions.HTTPClientError) as error:
            raise ConnectionError(f"AWS gives no credentials ({error})") from None
        except (
            exceptions.BotoCoreError,
            exceptions.ClientError,
            RuntimeError,
            ValueError,
        ) as error:
            self._credentials = None  # so that the next try finds a new login
            raise PermissionError(
                f"AWS gives no credentials ({error}); log in, correct AWS_PROFILE, or set "
                "AWS_SKIP_SIGNATURE=true for a public bucket"
            ) from None


@functools.lru_cache(8)
def _signing_key(secret: str, scope: str) -> bytes:
    key = f"AWS4{secret}".encode()
    for part in scope.split("/"):
        key = hmac.digest(key, part.encode(), "sha256")
    return key


def _session(makes_calls: bool = True) -> Any:
    """Only calls need botocore's handlers, which are slow to register."""
    session = botocore.session.Session(include_builtin_handlers=makes_calls)
    session.register_component("data_loader", _SERVICE_MODELS)
    if region := os.environ.get("AWS_REGION"):  # which the CLI puts first, and botocore ignores
        session.set_config_variable("region", region)
    return session
