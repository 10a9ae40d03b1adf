"""The chat in which a model answers with SQL: the tokens that it is shown, and what its turns are taken to say."""

import json
import re
from functools import partial
from typing import Any, NamedTuple

import transformers

# A turn is read in one pass from the left, so that a tag inside a thought, a call or a quoted value is only text.
PIECE = re.compile(
    r"""<think>.*?(?:</think>|\Z)                                            # one that was cut has no end
      | </think> | <tool_response> | <tool_call>
      | <answer>(?P<answer>(?>(?<!\w)'[^']*'|(?!<answer>).)*?)</answer>
      | (?P<json>\{\s*"(?:name|arguments|parameters|type)"\s*:)              # some models leave the tags out""",
    re.DOTALL | re.VERBOSE,
)
FENCE = re.compile(r"(?<!\w)'[^']*'|```(?:sql(?:ite3?)?\b)?(.*?)```", re.DOTALL | re.IGNORECASE)  # not in a value
DECODER = json.JSONDecoder(strict=False)  # a query may hold a raw newline


class Chat:
    """A chat template, read once. Episodes then only append token IDs, as some templates rewrite earlier turns."""

    def __init__(self, model: str, system_prompt: str) -> None:
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(model, clean_up_tokenization_spaces=False)
        self.system_prompt = system_prompt
        if not self.tokenizer.chat_template:
            raise ValueError(f"--model {model} has no chat template; use its instruction-tuned version")
        controls = [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special]
        self.control = re.compile(f"({'|'.join(map(re.escape, controls))})")

        # Render a made-up conversation, and cut it into frames that have @USER@ where a message goes.
        turns = [("system", system_prompt), ("user", "@USER@"), ("assistant", "@MODEL@"), ("user", "@USER@")]
        messages = [{"role": role, "content": content} for role, content in turns if content]
        render = partial(self.tokenizer.apply_chat_template, tokenize=False, add_generation_prompt=True)
        self.opening = str(render(messages[:-2]))
        self.opens_thought = self.opening.rstrip().endswith("<think>")
        after_turn = self.control.split(str(render(messages)).split("@MODEL@")[1], maxsplit=1)
        if len(after_turn) < 3 or after_turn[0].strip():
            raise ValueError(f"--model {model}: its chat template does not end a turn with a special token")
        self.end_of_turn: int = self.tokenizer.get_added_vocab()[after_turn[1]]
        self.between_turns: str = after_turn[2]
        self.stops = {self.end_of_turn, self.tokenizer.eos_token_id}  # a sampler adds its model's own

    def encode(self, text: str, frame: str = "@USER@") -> list[int]:
        """Text in a frame of the template. A control token in the text stays plain text."""
        ids = []
        for piece in self.control.split(frame):
            filled, plain = piece.replace("@USER@", text), not self.control.fullmatch(piece)
            ids += self.tokenizer.encode(filled, add_special_tokens=False, split_special_tokens=plain)
        return ids


def tool_response(text: str) -> str:
    """In its tags, and escaped so that a cell cannot close them."""
    return "<tool_response>\n" + re.sub(r"<(/?tool_response>)", r"&lt;\1", text) + "\n</tool_response>"


class Call(NamedTuple):
    name: str = ""  # empty in a malformed call
    arguments: dict[str, Any] = {}


def _read_call(text: str, start: int) -> tuple[Call, int]:
    """The call whose JSON begins at `start`, and where to read on."""
    try:
        body, end = DECODER.raw_decode(text, start)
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
        elif piece["json"] or piece[0] == "<tool_call>":
            found, at = _read_call(text, piece.start()) if piece["json"] else (Call(), at)
            call = call if answer or has_called else found
    return answer, call
