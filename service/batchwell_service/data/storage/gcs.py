"""A bucket in Google Cloud Storage, through its XML API, which lists and reads as S3 does."""

import functools
import json
import os
import threading
from typing import Any

import google.auth
from google.auth import exceptions
from google.auth.transport.requests import Request
from google.oauth2 import service_account

from batchwell_service.data.storage.endpoint import Endpoint, is_set

_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]


class GoogleEndpoint(Endpoint):
    def __init__(self, bucket: str) -> None:
        url = os.environ.get("GOOGLE_BASE_URL") or "https://storage.googleapis.com"
        super().__init__(f"{url.rstrip('/')}/{bucket}")
        self._is_public = is_set("GOOGLE_SKIP_SIGNATURE")
        self._lock = threading.Lock()
        self._credentials: Any = None

    def authorize(self, method: str, url: str, body: bytes = b"") -> dict[str, str]:
        headers: dict[str, str] = {}
        if self._is_public:
            return headers
        try:
            with self._lock:
                self._credentials = self._credentials or _find_credentials()
                if not self._credentials.valid:  # which ends some minutes before the token does
                    self._credentials.refresh(functools.partial(Request(), timeout=15))
                self._credentials.apply(headers)
        except (exceptions.GoogleAuthError, ValueError) as error:
            self._credentials = None  # so that the next try finds a new login
            reason = f"Google gives no credentials ({error})"
            if isinstance(error, exceptions.TransportError) or getattr(error, "retryable", False):
                raise ConnectionError(reason) from None
            raise PermissionError(
                f"{reason}; log in, correct GOOGLE_APPLICATION_CREDENTIALS, or set "
                "GOOGLE_SKIP_SIGNATURE=true for a public bucket"
            ) from None
        return headers


def _find_credentials() -> Any:
    if key := os.environ.get("GOOGLE_SERVICE_ACCOUNT_KEY"):
        accounts: Any = service_account.Credentials  # whose methods have no types
        return accounts.from_service_account_info(json.loads(key), scopes=_SCOPES)
    return google.auth.default(_SCOPES)[0]
