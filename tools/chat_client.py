"""One request to an OpenAI-compatible server, for the tools that use one."""

import http.client
import json
import os
import urllib.error
import urllib.request
from typing import Any

REPLY_LIMIT = 2**20  # bytes


def complete(url: str, body: dict[str, Any], timeout: float = 600) -> dict[str, Any]:
    """The reply's first choice. `url` ends with /v1, and the key is OPENAI_API_KEY. A failure is a ValueError."""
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
        said = error.read(300).decode(errors="replace") if isinstance(error, urllib.error.HTTPError) else ""
        raise ValueError(f"{url} gave no chat completion ({' '.join(f'{error} {said}'.split())})") from None
