"""A conversation about one question, as text and as the token IDs that are trained on."""

from dataclasses import dataclass, field
from typing import NamedTuple

from common.sql_chat import Chat
from common.sql_tasks import Task


class Outcome(NamedTuple):
    observation: str | None = None  # the next user message; None ends the episode
    answer: str | None = None
    query: str | None = None  # what the tool was asked to run
    error: str | None = None  # if the tool replied with one


@dataclass
class Episode:
    task: Task
    messages: list[dict[str, str]]  # the text, for people; training reads `ids` alone
    ids: list[int]
    turn_start: int = 0  # where in `ids` the turn being written begins
    actions: list[int] = field(default_factory=list)  # where in `ids` the model chose the token; only these are trained
    logprobs: list[float] = field(default_factory=list)  # the sampler's, for each action
    entropy: float = 0.0  # summed over the actions
    outcomes: list[Outcome] = field(default_factory=list)  # of each finished turn
    cut: bool = False  # by a token limit
    done: bool = False
    reward: float = 0.0
    advantage: float = 0.0

    @classmethod
    def start(cls, task: Task, chat: Chat, prompt: str, max_tokens: int) -> "Episode":
        ids = chat.encode(prompt, chat.opening)
        messages = [{"role": "system", "content": chat.system_prompt}, {"role": "user", "content": prompt}]
        return cls(task, messages, ids, turn_start=len(ids), done=len(ids) >= max_tokens)

    @property
    def answer(self) -> str | None:
        return self.outcomes[-1].answer if self.outcomes else None

    def add_action(self, token: int, logprob: float, entropy: float) -> None:
        self.actions.append(len(self.ids))
        self.ids.append(token)
        self.logprobs.append(logprob)
        self.entropy += entropy

    def add_text(self, chat: Chat, text: str, given: str) -> None:
        """A turn to imitate in a warm start, from where its `given` beginning ends."""
        self.ids += [*chat.encode_turn(text), chat.end_of_turn]
        skipped = len(chat.encode_turn(given)) if given else 0
        self.actions += range(self.turn_start + skipped, len(self.ids))

    def close_turn(self, chat: Chat) -> str:
        """End the model's turn as the template does, and return its text."""
        if self.ids[-1] != chat.end_of_turn:
            self.ids.append(chat.end_of_turn)
        text = str(chat.tokenizer.decode([token for token in self.ids[self.turn_start :] if token not in chat.stops]))
        text = "<think>" + text if chat.opens_thought else text
        self.messages.append({"role": "assistant", "content": text})
        return text

    def add_outcome(self, chat: Chat, outcome: Outcome, max_tokens: int) -> None:
        """Append the environment's reply, or end the episode if there is none."""
        self.outcomes.append(outcome)
        if outcome.observation is None:
            self.done = True
            return
        # A result may fill a third of the tokens that are left, so that later turns have room too.
        room = max(0, max_tokens - len(self.ids)) // 3
        result, tag, ending = outcome.observation.partition("\n</tool_response>")
        if len(ids := chat.encode(result)) > room:
            result = f"{chat.tokenizer.decode(ids[:room])}\n(cut to fit)"
        self.messages.append({"role": "user", "content": result + tag + ending})
        self.ids += chat.encode_reply(result + tag + ending)
        self.turn_start = len(self.ids)
        if len(self.ids) >= max_tokens:
            self.cut = self.done = True

    def record(self) -> dict:
        """For episodes.jsonl. The prompt is left out, as a schema can be long."""
        about = {"question": self.task.question, "db_id": self.task.db.stem, "reference": self.task.gold}
        played = {"messages": self.messages[2:], "answer": self.answer, "cut": self.cut}
        return about | played | {"reward": self.reward, "advantage": self.advantage}
