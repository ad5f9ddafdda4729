"""Between text and token ids: chat templates, the thinking mode, BOS and stop tokens."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from groupwise.config.schema import ModelConfig, TaskConfig
from groupwise.episodes import Message, Problem
from groupwise.errors import UsageError, first_line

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


class Chat:
    def __init__(self, tokenizer: Any, model: ModelConfig, task: TaskConfig) -> None:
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

    def _render(self, messages: Sequence[Message], thinking: bool | None, open_reply: bool = True) -> str:
        if not self._tokenizer.chat_template:
            raise UsageError(
                "The prompts are chats, but the model has no chat template. Set model.chat_template, "
                "or use plain string prompts with task.chat = false."
            )
        # Templates spell the switch in either way.
        switches = {} if thinking is None else {"enable_thinking": thinking, "thinking": thinking}
        try:
            text: str = self._tokenizer.apply_chat_template(
                list(messages), tokenize=False, add_generation_prompt=open_reply, **switches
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

    def prompt_text(self, problem: Problem) -> str:
        messages = self.messages(problem)
        if isinstance(problem.prompt, str) and not self._wraps_strings:
            return "\n\n".join(message["content"] for message in messages)
        if messages[-1]["role"] == "assistant":  # the start of the reply is given
            return self._render(messages[:-1], self._thinking) + str(messages[-1]["content"])
        return self._render(messages, self._thinking)

    def encode(self, text: str) -> tuple[int, ...]:
        """With exactly one BOS where the model wants one, whether or not the text spells it."""
        text = text.encode(errors="replace").decode()  # tokenizers refuse lone surrogates
        ids = self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
        return tuple(ids if ids[:1] == self._bos else self._bos + ids)

    def decode(self, ids: Sequence[int], special: bool = False) -> str:
        options = {"skip_special_tokens": not special, "clean_up_tokenization_spaces": False}
        text: str = self._tokenizer.decode(list(ids), **options)
        return text

    def stop_ids(self, *configs: Any) -> frozenset[int]:
        """Every end token that the configs or the tokenizer name, and the one that ends a reply in a chat."""
        ids: set[int | None] = set()
        for source in (*configs, self._tokenizer):
            named = getattr(source, "eos_token_id", None)
            ids.update(named if isinstance(named, list) else [named])
        if self._tokenizer.chat_template:
            reply = {"role": "assistant", "content": _MARKER}
            _, found, ending = self._render([_QUESTION, reply], self._thinking, False).rpartition(_MARKER)
            added = self._tokenizer.added_tokens_decoder
            first = self._tokenizer.encode(ending.strip(), add_special_tokens=False)[:1] if found else []
            ids.update(token for token in first if token in added and added[token].special)
        return frozenset(token for token in ids if token is not None)
