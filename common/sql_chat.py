"""A model's chat template, read once. Episodes then only append token IDs, as some templates rewrite earlier turns."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import date

import transformers
from jinja2 import TemplateError

from common.sql_turns import Call, read_turn

USER = {"role": "user", "content": "@USER@"}  # a frame is rendered text, with this where a message goes
MODEL = {"role": "assistant", "content": "@MODEL@"}
TODAY = date(2025, 1, 1)  # some templates state the date, and a resumed run must see the same prompts
CLOCK = r"""strftime_now\(\s*["'](.*?)["']\s*\)"""


class Chat:
    def __init__(self, model: str, system_prompt: str, tools: Sequence[dict] = ()) -> None:
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(model, clean_up_tokenization_spaces=False)
        if not self.tokenizer.chat_template:
            raise ValueError(f"--model {model} has no chat template; use its instruction-tuned version")
        controls = [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special]
        self.control = re.compile(f"({'|'.join(map(re.escape, controls))})")

        # With no system message or tools, which Mistral's template would put before every later message too.
        before_turn, _, after_turn = self.render([USER, MODEL, USER]).partition("@MODEL@")
        pieces = self.control.split(after_turn, maxsplit=1)
        if len(pieces) < 3 or pieces[0].strip():
            raise ValueError(f"--model {model}: its chat template does not end a turn with a special token")
        self.end_text, self.between_turns = pieces[1], pieces[1] + pieces[2]
        self.end_of_turn: int = self.tokenizer.get_added_vocab()[self.end_text]
        self.stops = {self.end_of_turn, self.tokenizer.eos_token_id}  # a sampler adds its model's own

        self.tools: list[dict] = list(tools)
        self.has_own_calls = bool(tools) and self._try_tools()
        self.system_prompt = re.sub(r"<tool_call>.*?</tool_call>", lambda call: self.own_form(call[0]), system_prompt)
        self.opening = self._open_with(self.system_prompt)
        self.opens_thought = self.opening.rstrip().endswith("<think>")
        self.before_turn = self.opening.rpartition("@USER@")[2]
        self.space = " " if before_turn.endswith(" ") and not self.opening.endswith(" ") else ""  # as Mistral's has

    def render(self, messages: list, tools: list[dict] | None = None, prompt: bool = True) -> str:
        template = self.tokenizer.get_chat_template(tools=tools or None)
        template = re.sub(CLOCK, lambda call: repr(TODAY.strftime(call[1])), template)
        options: dict = {"tools": tools or None, "add_generation_prompt": prompt, "chat_template": template}
        return str(self.tokenizer.apply_chat_template(messages, tokenize=False, **options))

    def _open_with(self, system_prompt: str) -> str:
        """Where the template has no system role, the first user message begins with the system prompt."""
        if not system_prompt:
            return self.render([USER], self.tools)
        with suppress(TemplateError):
            if "@SYSTEM@" in self.render([{"role": "system", "content": "@SYSTEM@"}, USER], self.tools):
                return self.render([{"role": "system", "content": system_prompt}, USER], self.tools)
        return self.render([{"role": "user", "content": f"{system_prompt}\n\n@USER@"}], self.tools)

    def _try_tools(self) -> bool:
        """Whether the template can write a call. `tools` is emptied unless it shows them, and its calls can be read."""
        function = self.tools[0]["function"]
        call = Call(function["name"], dict.fromkeys(function["parameters"]["properties"], "SELECT 'a\"b'"))
        shows, written = False, ""
        with suppress(TemplateError, TypeError):
            shows = call.name in self.render([USER], self.tools)
            written = self._write_call(call)
        writes = call.name in written
        if not shows or (writes and read_turn(written) != (None, call)):
            self.tools = []
        return bool(self.tools) and writes

    def _write_call(self, call: Call) -> str:
        tool_calls = [{"id": "call00001", "type": "function", "function": call._asdict()}]
        text = self.render([USER, MODEL | {"content": "", "tool_calls": tool_calls}], self.tools, prompt=False)
        before = self.render([USER, MODEL], self.tools, prompt=False).partition("@MODEL@")[0]
        return text[len(os.path.commonprefix([before, text])) :].rpartition(self.end_text)[0]

    def own_form(self, text: str) -> str:
        """A call in <tool_call> tags, or that opening tag alone, as the model would write it. Other text stays."""
        if not (self.has_own_calls and text.startswith("<tool_call>")) or self.control.search(text):
            return text
        _, call = read_turn(text)
        if call and call.name:
            return self._write_call(call)
        return re.split(r'(?<=\{")|@NAME@', self._write_call(Call("@NAME@", {})))[0]

    def encode(self, text: str, frame: str = "@USER@") -> list[int]:
        """Text in a frame of the template. A control token in the text stays plain text."""
        if not self.control.search(text):  # in one piece, as some tokenizers treat the spaces around controls specially
            return self.tokenizer.encode(frame.replace("@USER@", text), add_special_tokens=False)
        ids = []
        for piece in self.control.split(frame):
            filled, plain = piece.replace("@USER@", text), not self.control.fullmatch(piece)
            ids += self.tokenizer.encode(filled, add_special_tokens=False, split_special_tokens=plain)
        return ids

    def encode_reply(self, text: str) -> list[int]:
        """A user message, from after the end of the model's turn to the start of its next."""
        return self.encode(text, self.between_turns)[1:]

    def encode_turn(self, text: str) -> list[int]:
        """The model's turn, as it is tokenised where it stands."""
        own, opening = self.own_form(text), "</think>" if self.opens_thought else ""
        text, frame = (text, f"{opening}{self.space}@USER@") if own == text else ("", opening + own)
        before, ids = self.encode("", self.before_turn), self.encode(text, self.before_turn + frame)
        return ids[len(before) :] if ids[: len(before)] == before else self.encode(text, frame)
