"""Between text and token ids: chat templates, the thinking mode, BOS and stop tokens."""

import json
import logging
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import jinja2

from groupwise.config.schema import ModelConfig, TaskConfig
from groupwise.episodes import Message, Problem, Turn
from groupwise.errors import UsageError, first_line
from groupwise.model.tree import as_indices, common_prefix
from groupwise.rewards.answers.reasoning import opens_reasoning

log = logging.getLogger(__name__)

_QUESTION: Message = {"role": "user", "content": "Hello"}
_MARKER = "groupwise"


def _template_text(setting: str) -> str:
    if "{{" in setting or "{%" in setting:
        return setting
    try:
        return Path(setting).read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise UsageError(f"model.chat_template is neither a template nor a readable file: {error}") from error


def _tools(problem: Problem) -> Any:
    """The schemas in a column "tools", which data sets often keep as JSON text."""
    tools = problem.columns.get("tools")
    with suppress(ValueError):
        tools = json.loads(tools) if isinstance(tools, str) else tools
    return (
        tools if isinstance(tools, list) and tools and all(isinstance(tool, dict) for tool in tools) else None
    )


class Chat:
    def __init__(self, tokenizer: Any, model: ModelConfig, task: TaskConfig, *configs: Any) -> None:
        """`configs` are the model's, which may name stop tokens."""
        self._configs, self._is_raw = configs, task.chat is False
        self._tokenizer, self._system_prompt, self._thinking = tokenizer, task.system_prompt, model.thinking
        if model.chat_template:
            tokenizer.chat_template = _template_text(model.chat_template)
        self._wraps_strings = bool(tokenizer.chat_template) if task.chat is None else task.chat
        bos = tokenizer.bos_token_id
        self._bos = [bos] if bos is not None and tokenizer.encode("a")[:1] == [bos] else []
        if model.thinking is not None and (
            not tokenizer.chat_template or self._render([_QUESTION], True) == self._render([_QUESTION], False)
        ):
            log.warning("model.thinking has no effect: this model's chat template has no thinking switch.")

    def _render(
        self, messages: Sequence[Message], thinking: bool | None, open_reply: bool = True, tools: Any = None
    ) -> str:
        if not self._tokenizer.chat_template:
            raise UsageError(
                "The prompts are chats, but the model has no chat template. Set model.chat_template, "
                "or task.chat = false to use their plain text."
            )
        # Templates spell the switch in either way.
        switches = {} if thinking is None else {"enable_thinking": thinking, "thinking": thinking}
        try:
            text: str = self._tokenizer.apply_chat_template(
                list(messages), tokenize=False, add_generation_prompt=open_reply, tools=tools, **switches
            )
        except (jinja2.TemplateError, TypeError) as error:
            raise UsageError(f"The chat template refused a prompt: {first_line(error)}") from error
        return text

    def messages(self, problem: Problem) -> list[Message]:
        """The prompt as a chat, with the system prompt unless it brings its own."""
        prompt = problem.prompt
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
        if self._system_prompt and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": self._system_prompt})
        return messages

    def _is_plain(self, problem: Problem) -> bool:
        return self._is_raw or (isinstance(problem.prompt, str) and not self._wraps_strings)

    def _context(self, problem: Problem, messages: Sequence[Message]) -> str:
        """The text that the next reply follows."""
        if self._is_plain(problem):
            return "\n\n".join(message["content"] for message in messages)
        return self._render(messages, self._thinking, tools=_tools(problem))

    def prompt_text(self, problem: Problem) -> str:
        messages = self.messages(problem)
        if messages[-1]["role"] == "assistant":  # the start of the reply is given
            return self._context(problem, messages[:-1]) + str(messages[-1]["content"])
        return self._context(problem, messages)

    def _reply_text(self, problem: Problem, messages: Sequence[Message], context: str) -> str:
        """The last message as the template writes it after `context`, but with all of its reasoning."""
        message, before = messages[-1], context.rstrip().removesuffix("<think>")
        thought, closed, said = message["content"].rpartition("</think>")
        thought = (message.get("reasoning_content") or thought).strip().removeprefix("<think>").strip()
        is_open = before != context.rstrip()
        if self._is_plain(problem):
            text: str = message["content"] + (self._tokenizer.eos_token or "")
        else:
            whole = self._render(messages, self._thinking, False, _tools(problem))
            start = next((part for part in (context, before) if whole.startswith(part)), None)
            if start is None and message.get("tool_calls"):
                raise ValueError(
                    "the chat template writes this tool call in another context than sampling has"
                )
            text = said + self._reply_ending if start is None else whole[len(start) :]
        # Some templates drop the reasoning of a finished turn, which is just what is to be learnt.
        if "</think>" not in text and (closed or thought or is_open or opens_reasoning(problem.prompt)):
            text = f"{'' if opens_reasoning(problem.prompt) else '<think>'}{thought}</think>{text}"
        return text.removeprefix("<think>").lstrip("\n") if is_open and text.startswith("<think>") else text

    def _until_stop(self, text: str) -> tuple[int, ...]:
        ids = self._encode(text)
        ends = [index for index, token in enumerate(ids) if token in self.stop_ids]
        eos = [] if self._tokenizer.eos_token_id is None else [self._tokenizer.eos_token_id]
        return tuple(ids[: ends[0] + 1] if ends else ids + eos)

    def turns(self, problem: Problem, messages: Sequence[Message], first: int) -> list[Turn]:
        """The assistant's messages from `first` on, each in the context that sampling would give it."""
        turns: list[Turn] = []
        before: tuple[int, ...] = ()
        for index in (
            index for index in range(first, len(messages)) if messages[index]["role"] == "assistant"
        ):
            if index == first and messages[index - 1]["role"] == "assistant":  # it goes on from a given start
                context = self.prompt_text(problem)
                text = messages[index]["content"] + ("" if self._is_plain(problem) else self._reply_ending)
            else:
                context = self._context(problem, messages[:index])
                text = self._reply_text(problem, messages[: index + 1], context)
            prompt, reply = self.encode(context), self._until_stop(text)
            kept = common_prefix(as_indices(before), as_indices(prompt))
            turns.append(Turn(prompt[kept:], reply, (), 0, len(turns) - 1 if turns else None, kept))
            before = prompt + reply
        return turns

    def _encode(self, text: str) -> list[int]:
        text = text.encode(errors="replace").decode()  # tokenizers refuse lone surrogates
        ids: list[int] = self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
        return ids

    def encode(self, text: str) -> tuple[int, ...]:
        """With exactly one BOS where the model wants one, whether or not the text spells it."""
        ids = self._encode(text)
        return tuple(ids if ids[:1] == self._bos else self._bos + ids)

    def decode(self, ids: Sequence[int], special: bool = False) -> str:
        options = {"skip_special_tokens": not special, "clean_up_tokenization_spaces": False}
        text: str = self._tokenizer.decode(list(ids), **options)
        return text

    @cached_property
    def _reply_ending(self) -> str:
        """What the template puts after a reply."""
        reply = {"role": "assistant", "content": _MARKER}
        _, found, ending = self._render([_QUESTION, reply], self._thinking, False).rpartition(_MARKER)
        return ending if found else ""

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        """Every end token that the configs or the tokenizer name, and the one that ends a reply in a chat."""
        ids: set[int | None] = set()
        for source in (*self._configs, self._tokenizer):
            named = getattr(source, "eos_token_id", None)
            ids.update(named if isinstance(named, list) else [named])
        if self._tokenizer.chat_template:
            added, first = self._tokenizer.added_tokens_decoder, self._encode(self._reply_ending.strip())[:1]
            ids.update(token for token in first if token in added and added[token].special)
        return frozenset(token for token in ids if token is not None)
