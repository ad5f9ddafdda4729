"""The `rollout` that an episode function gets."""

import asyncio
import copy
import json
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from decimal import Decimal
from numbers import Real
from pathlib import Path
from typing import Any

from groupwise.clock import Clock
from groupwise.config.schema import Config
from groupwise.episodes import ChatReply, Message
from groupwise.errors import Truncated
from groupwise.model.chat import Chat
from groupwise.model.conversation import Conversation
from groupwise.model.tools import tool_schemas
from groupwise.outside.models import Outside
from groupwise.rollout.assignment import Attempt
from groupwise.sampling.sampler import Request, Sampler
from groupwise.tasks.prompts import read_prompt

_SCOLDING_SECONDS = 1.0


@dataclass(frozen=True)
class Services:
    """What all the episodes of a run share."""

    config: Config
    sampler: Sampler
    chat: Chat
    context_tokens: int
    outside: Outside
    notify: Callable[[], None]  # that an episode has done something, which may be work for the sampler


def _read_messages(messages: Any) -> list[Message]:
    """A checked copy, because the caller goes on changing its own."""
    if isinstance(messages, str):
        return [{"role": "user", "content": messages}]
    # A tool's result is often a number or a dict.
    given = [
        item | {"content": json.dumps(item.get("content"), ensure_ascii=False, default=str)}
        if isinstance(item, dict) and item.get("role") == "tool" and not isinstance(item.get("content"), str)
        else item
        for item in messages
    ]
    return copy.deepcopy(list(read_prompt(given)))  # type: ignore[arg-type]


class Playthrough:
    """Our side of one episode while its function runs."""

    def __init__(self, services: Services, attempt: Attempt, folder: Path) -> None:
        self.services, self.attempt, self.folder = services, attempt, folder
        self.clock, self.conversation = Clock(services.config.rollout.timeout), Conversation(services.chat)
        self.asked: list[dict[str, Any]] = []
        self.ran_out = self.is_over = self._was_told = False
        self._lock, self._open = threading.Lock(), set[Future[Any]]()

    async def check_running(self) -> None:
        if self.is_over:
            # Code that swallows the cancellation and calls again must not spin.
            await asyncio.sleep(_SCOLDING_SECONDS * self._was_told)
            self._was_told = True
            raise asyncio.CancelledError("this episode is over")

    async def result(self, submit: Callable[[], Future[Any]]) -> Any:
        """Of work that is cancelled when the episode ends."""
        with self._lock:
            if self.is_over:
                raise asyncio.CancelledError("this episode is over")
            self._open.add(future := submit())
        self.services.notify()
        try:
            return await asyncio.wrap_future(future)
        finally:
            with self._lock:
                self._open.discard(future)
            self.services.notify()

    def end(self) -> None:
        with self._lock:
            self.is_over = True
            for future in self._open:
                future.cancel()
        self.services.sampler.release(self)
        self.services.notify()


class Rollout:
    """An episode's way to the policy and to outside models. It works until the episode ends."""

    def __init__(self, playthrough: Playthrough) -> None:
        self._play, self._services, self._attempt = playthrough, playthrough.services, playthrough.attempt

    @property
    def sample(self) -> int:
        """The episode's index in its group."""
        return self._attempt.sample

    @property
    def folder(self) -> Path:
        """For files that are kept with the episode."""
        return self._play.folder

    async def chat(
        self,
        messages: str | Sequence[Message],
        tools: Sequence[Any] | None = None,
        stop: str | Sequence[str] | None = None,
        max_tokens: int | None = None,
    ) -> ChatReply:
        """The policy's next reply, which is trained on. Raises `Truncated` if no turn or room is left."""
        play, services, settings = self._play, self._services, self._services.config.rollout
        await play.check_running()
        stops = (*settings.stop, *([stop] if isinstance(stop, str) else stop or ()))
        if not all(isinstance(text, str) and text for text in stops):
            raise ValueError(f"stop should be a list of strings, but is {stop!r:.60}")
        if max_tokens is not None and (not isinstance(max_tokens, int) or max_tokens < 1):
            raise ValueError(f"max_tokens should be a whole number above 0, but is {max_tokens!r:.60}")
        conversation, conditions = play.conversation, self._attempt.conditions
        exchange = conversation.prepare(
            services.chat.with_system(_read_messages(messages)), tool_schemas(tools)
        )
        turn, room = len(conversation.exchanges), services.context_tokens - len(exchange.ids)
        if room < 1 or turn == settings.max_turns:
            play.ran_out = True
            await asyncio.sleep(0)
            raise Truncated(
                f"{len(exchange.ids)} tokens leave no room in rollout.max_context"
                if room < 1
                else f"all {turn} turns of rollout.max_turns are used"
            )
        conversation.exchanges.append(exchange)
        key, limit = (
            self._attempt.key(services.config.seed, turn),
            min(room, max_tokens or settings.max_tokens),
        )
        request = Request(exchange.ids, limit, conditions.temperature, key, conditions.version, stops, play)

        def submit() -> Future[Any]:
            future = services.sampler.submit(request)
            play.clock.stop()
            future.add_done_callback(lambda _: play.clock.start())  # even if this loop is blocked by then
            return future

        completion = await play.result(submit)
        play.ran_out |= completion.truncated
        return copy.deepcopy(
            conversation.answer(exchange, completion.turn(), completion.text, completion.truncated)
        )

    async def ask(self, name: str, messages: str | Sequence[Message], **options: Any) -> ChatReply:
        """The reply of the model under `[outside.NAME]`. `options` go into the request, such as `tools`."""
        play, outside = self._play, self._services.outside
        await play.check_running()
        outside.require(name)
        sent = _read_messages(messages)
        options |= {"tools": tool_schemas(options.get("tools")) or None}
        before: list[Message] = next(
            (entry["history"] for entry in reversed(play.asked) if entry["name"] == name), []
        )
        kept = len(before) if sent[: len(before)] == before else 0
        play.asked.append(entry := {"name": name, "kept": kept, "messages": sent[kept:], "history": sent})
        reply: ChatReply = await play.result(
            lambda: outside.submit(outside.ask(name, sent, options, play.clock, self._attempt.names))
        )
        entry |= {"reply": reply.message, "history": [*sent, reply.message]}
        return copy.deepcopy(reply)

    def record(self, name: str, *, cost_usd: float = 0.0, **details: Any) -> None:
        """Enter spending made elsewhere in the ledger, with any `details`, such as `prompt_tokens`."""
        if (
            not isinstance(name, str)
            or not isinstance(cost_usd, Real | Decimal)
            or not 0 <= float(cost_usd) < math.inf
        ):
            raise ValueError(
                f"record needs a name and a cost of 0 or more, but got {name!r:.40} and {cost_usd!r:.40}"
            )
        row: Mapping[str, Any] = {**details, "cost_usd": float(cost_usd)}
        self._services.outside.record(name, row, self._attempt.names)
        self._services.notify()
