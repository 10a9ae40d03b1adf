"""What a model's turn is taken to say, an answer or a call, and how the tool's reply is wrapped."""

import json
import re
from typing import Any, NamedTuple

# A turn is read in one pass from the left, so that a tag inside a thought, a call or a quoted value is only text.
PIECE = re.compile(
    r"""<think>.*?(?:</think>|\Z)                                            # one that was cut has no end
      | </think> | <tool_response> | <tool_call>
      | <answer>(?P<answer>(?>(?<!\w)'[^']*'|(?!<answer>).)*?)</answer>
      | \[TOOL_CALLS\](?P<tool>\w+)(?:\[CALL_ID\]\w+)?\[ARGS\]              # Mistral's later form
      | <function=(?P<function>\w+)>(?P<body>(?>(?!<function=).)*?)</function>  # Qwen3-Coder's
      | (?P<json>\{\s*"(?:name|arguments|parameters|type)"\s*:)              # some models leave the tags out""",
    re.DOTALL | re.VERBOSE,
)
FENCE = re.compile(r"(?<!\w)'[^']*'|```(?:sql(?:ite3?)?\b)?(.*?)```", re.DOTALL | re.IGNORECASE)  # not in a value
DECODER = json.JSONDecoder(strict=False)  # a query may hold a raw newline


def tool_response(text: str) -> str:
    """In its tags, and escaped so that a cell cannot close them."""
    return "<tool_response>\n" + re.sub(r"<(/?tool_response>)", r"&lt;\1", text) + "\n</tool_response>"


class Call(NamedTuple):
    name: str = ""  # empty in a malformed call
    arguments: dict[str, Any] = {}


def _read_call(text: str, piece: re.Match) -> tuple[Call, int]:
    """The call that begins with that piece, and where to read on."""
    if piece["function"]:
        pairs = re.findall(r"(?s)<parameter=(\w+)>\n?(.*?)\n?</parameter>", piece["body"])
        return Call(piece["function"], dict(pairs)), piece.end()
    if piece[0] == "<tool_call>":  # a malformed one, unless a later piece is its body
        return Call(), piece.end()
    start = piece.end() if piece["tool"] else piece.start()
    try:
        body, end = DECODER.raw_decode(text, start)
        if piece["tool"]:
            return Call(piece["tool"], {**body}), end
        arguments = body.get("arguments", body.get("parameters"))  # Llama's name for them
        arguments = DECODER.decode(arguments) if isinstance(arguments, str) else arguments
        return Call(body["name"], {**arguments}), end
    except (ValueError, KeyError, TypeError, RecursionError):
        return Call(), start + 1


def read_turn(text: str) -> tuple[str | None, Call | None]:
    """(answer, call), of which at most one is set. What follows a call is not read: the model has not seen its rows."""
    answer, call, at = None, None, 0
    while piece := PIECE.search(text, at):
        at, has_called = piece.end(), bool(call and call.name)
        if piece[0] == "</think>":  # the chat template opened this thought, so all before it was a draft
            answer, call = None, None
        elif piece[0] == "<tool_response>" and call:
            break
        elif piece["answer"] is not None and not has_called:
            fenced = [query for query in FENCE.findall(piece["answer"]) if query]
            answer, call = (fenced[-1] if fenced else piece["answer"]).strip() or None, None
        elif piece["json"] or piece["tool"] or piece["function"] or piece[0] == "<tool_call>":
            found, at = _read_call(text, piece)
            call = call if answer or has_called else found
    return answer, call
