"""Retries of transient Hub errors, and translation of permanent ones."""

import time
from collections.abc import Callable

from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import parse_ratelimit_headers

from ..runtime.errors import UserError
from ..runtime.logging import log_info

RETRY_DELAYS = (1, 5, 25)
# The Hub's rate-limit window is five minutes. A longer delay is left to the user.
_MAX_RETRY_DELAY = 300
# By X-Error-Code, which takes precedence, or by HTTP status.
_REMEDIES: dict[str | int, str] = {
    "StorageLimitReached": "Your Hub storage quota is full; free some storage, or raise the quota.",
    "GatedRepo": "The repository is gated; request access on its page, or choose another --repo.",
    401: "The Hub does not accept your token; run `hf auth login` with a write token.",
    403: "Your token may not write to that repository; check --repo, or use a write token.",
    412: "Someone else changed the repository during the upload; inspect it, then publish again.",
}


def call_with_retry[Result](operation: Callable[[], Result]) -> Result:
    """Call the idempotent `operation`, retrying after transient errors.

    Raises:
        UserError: The error is permanent, or persists after all `RETRY_DELAYS`.
    """
    delays = iter(RETRY_DELAYS)
    while True:
        try:
            return operation()
        except UserError:
            raise
        except Exception as error:  # The client's HTTP library depends on its version.
            cause, requested_delay = f"{type(error).__name__}: {error}", None
            if http_error := _find_http_error(error):
                status = http_error.response.status_code
                cause = f"HTTP {status}: {http_error.server_message or 'no explanation'}"
                if 400 <= status < 500 and status not in (408, 429):
                    code = http_error.response.headers.get("X-Error-Code", "")
                    remedy = _REMEDIES.get(code) or _REMEDIES.get(status)
                    raise UserError(
                        f"{remedy or 'The Hub rejected the upload.'} ({' '.join(cause.split())})"
                    ) from error
                requested_delay = _get_requested_delay(http_error)
            cause, delay = " ".join(cause.split()), next(delays, None)
            if delay is None or (requested_delay or 0) > _MAX_RETRY_DELAY:
                when = f" in {requested_delay} s" if requested_delay else ""
                raise UserError(
                    f"Publishing did not finish ({cause}); run the same command again{when}."
                ) from error
            if requested_delay is not None:
                delay = requested_delay + 1  # The header is rounded to whole seconds.
            log_info(f"The Hub request failed ({cause}); retrying in {delay} s")
            time.sleep(delay)


def _find_http_error(error: BaseException | None) -> HfHubHTTPError | None:
    """Search the chain of causes, because the client wraps upload and validation errors."""
    while error is not None and not isinstance(error, HfHubHTTPError):
        error = error.__cause__
    return error


def _get_requested_delay(error: HfHubHTTPError) -> int | None:
    """Return the seconds until the rate limit resets, or a proxy's Retry-After."""
    # Every response has a RateLimit header, which matters only once the limit is exhausted.
    rate_limit = parse_ratelimit_headers(error.response.headers)
    if rate_limit and rate_limit.remaining == 0:
        return rate_limit.reset_in_seconds
    retry_after = error.response.headers.get("Retry-After", "")
    return int(retry_after) if retry_after.isdecimal() else None
