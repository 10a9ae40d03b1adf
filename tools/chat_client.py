"""One request to an OpenAI-compatible server, for the tools that use one."""

import email.utils
import http.client
import json
import os
import time
import urllib.error
import urllib.request
from typing import Any

REPLY_LIMIT = 2**20  # bytes


class Failure(ValueError):
    """`refusal` is what the server said, if it found fault with the request. `wait` is its Retry-After, in seconds."""

    refusal = ""
    wait = 0.0


def read_wait(value: str) -> float:
    """Retry-After holds seconds or a date (RFC 9110)."""
    if value.strip().isdecimal():
        return float(value)
    date = email.utils.parsedate_tz(value)
    return max(0.0, email.utils.mktime_tz(date) - time.time()) if date else 0.0


def complete(url: str, body: dict[str, Any], timeout: float = 600) -> dict[str, Any]:
    """The reply's first choice. `url` ends with /v1, and the key is OPENAI_API_KEY. It may raise a `Failure`."""
    url = url.rstrip("/") + "/chat/completions"
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    if key := os.environ.get("OPENAI_API_KEY"):
        request.add_unredirected_header("Authorization", f"Bearer {key}")
    try:
        with urllib.request.urlopen(request, timeout=timeout) as response:
            choice = json.loads(response.read(REPLY_LIMIT))["choices"][0]
        if not isinstance(choice["message"].get("content") or "", str):
            raise TypeError("its content is not text")
        return choice
    except (OSError, http.client.HTTPException, ValueError, LookupError, TypeError, AttributeError) as error:
        reply = error if isinstance(error, urllib.error.HTTPError) else None
        said = reply.read(1000).decode(errors="replace") if reply else ""
        failure = Failure(f"{url} gave no chat completion ({' '.join(f'{error} {said[:300]}'.split())})")
        failure.refusal = said if reply and reply.code in (400, 413, 422) else ""
        failure.wait = read_wait(reply.headers.get("Retry-After", "")) if reply else 0.0
        raise failure from None
