"""The HTTP spelling of the messages."""

STATUS_OF_CODE = {
    "invalid": 400,
    "unauthenticated": 401,
    "forbidden": 403,
    "not_found": 404,
    "changed": 409,
    "failed": 500,
    "unavailable": 503,
}
# Browsers let no page set a header that begins with Sec-.
NOT_A_PAGE = ("sec-batchwell-client", "1")
