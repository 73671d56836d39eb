"""What both daemons need in order to run: an event loop, signals, and tasks that end together."""

import asyncio
import gc
import logging
import os
import signal
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any, TypeVar

import uvloop

log = logging.getLogger(__name__)

T = TypeVar("T")


@contextmanager
def importing() -> Iterator[None]:
    """Importing torch makes very many objects that never die. Scanning them would slow the start and stall us later."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def run_daemon(main: Callable[[asyncio.Event], Coroutine[Any, Any, None]]) -> None:
    """Ctrl+C, SIGTERM or a closed terminal sets the event that `main` is given. A second Ctrl+C ends the process."""

    async def with_signals() -> None:
        stop = asyncio.Event()

        def on_signal(number: signal.Signals) -> None:
            if stop.is_set() and number is signal.SIGINT:
                os._exit(130)
            if not stop.is_set():
                log.info("Stopping. Press Ctrl+C again to stop without saving.")
                stop.set()

        loop = asyncio.get_running_loop()
        loop.set_exception_handler(_on_stray_error)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number is not signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
                loop.add_signal_handler(number, on_signal, number)
        await main(stop)

    uvloop.run(with_signals())


def _on_stray_error(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """hivemind leaves tasks to fail unwatched when a peer or p2pd goes. Our own tasks all have an owner."""
    log.debug("%s: %r", context["message"], context.get("exception"))


@asynccontextmanager
async def alongside(*helpers: Coroutine[Any, Any, Any]) -> AsyncIterator[None]:
    """Run `helpers` while the block runs. If one fails, the block is cancelled and that error is raised as it is."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(helper) for helper in helpers]
            yield
            for task in tasks:
                task.cancel()
    except BaseExceptionGroup as errors:
        raise errors.exceptions[0] from errors.exceptions[0].__cause__


async def first_of(*racers: Coroutine[Any, Any, T]) -> T:
    """The result of whichever ends first. The others are cancelled, and have ended when this returns."""
    tasks = [asyncio.create_task(racer) for racer in racers]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    return next(task for task in tasks if task in done).result()


async def until(condition: Callable[[], object], timeout_s: float | None = None, poll_s: float = 0.05) -> None:
    """Returns when `condition` holds or the time is up, whichever is first."""
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            while not condition():  # noqa: ASYNC110 (the conditions span several owners, with no one event to wait on)
                await asyncio.sleep(poll_s)


async def nap(wake: asyncio.Event, seconds: float) -> bool:
    """Sleep, unless `wake` is set first. Returns whether it was."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await wake.wait()
    woken = wake.is_set()
    wake.clear()
    return woken
