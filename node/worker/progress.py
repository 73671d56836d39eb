"""Following the worker's progress, for its volunteer and for its health check."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict, replace

from node.health import IDLE_PHASES, Watchdog
from node.rates import Rate
from node.worker.outlook import Outlook
from node.worker.session import Session
from node.worker.standing import Standing
from node.worker.syncing import WeightSearch

log = logging.getLogger(__name__)

_LOOK_S = 0.5
_LOG_S = 30.0
_DOWNLOAD_LOG_S = 5.0


class Progress:
    def __init__(self, standing: Standing, show: Callable[[Outlook], None] | None) -> None:
        """With nowhere to `show` it, progress goes to the log."""
        self.session: Session | None = None
        self.search: WeightSearch | None = None
        self.watchdog = Watchdog(time.monotonic())
        self._standing, self._show = standing, show
        self._rates: dict[str, Rate] = defaultdict(Rate)

    @property
    def credited_tokens(self) -> int:
        return 0 if self.session is None else self.session.control.directive.credited_tokens

    async def run(self) -> None:
        logged, logged_at = None, 0.0
        while True:
            now = time.monotonic()
            outlook = self._look(now)
            self.judge(outlook, now)
            step = (outlook.state, outlook.stage, outlook.phase, outlook.download_share > 0)
            if self._show is not None:
                self._show(outlook)
            elif step != logged or now - logged_at >= (_DOWNLOAD_LOG_S if outlook.download_share else _LOG_S):
                logged, logged_at = step, now
                log.info("%s", outlook.line(), extra={"progress": asdict(outlook)})
            await asyncio.sleep(_LOOK_S)

    def judge(self, outlook: Outlook, now: float) -> None:
        idle = outlook.state == "training" and outlook.coordinator_online and outlook.phase in IDLE_PHASES
        self.watchdog.observe((outlook.tokens, outlook.download_share), outlook.line(), excused=idle, now=now)

    def _look(self, now: float) -> Outlook:
        standing, session, rates = self._standing, self.session, self._rates
        stats = standing.stats()
        sent = sum(stats.sent_bytes.values())
        outlook = Outlook(
            state=standing.state,
            note=standing.note,
            stage=standing.stage,
            tokens=stats.tokens,
            credited_tokens=self.credited_tokens,
            tokens_per_s=rates["tokens"].per_second(stats.tokens, now),
            utilisation=min(1.0, rates["busy"].per_second(stats.busy_s, now)),
            sent_bytes=sent,
            sent_bytes_per_s=rates["sent"].per_second(sent, now),
            received_bytes_per_s=rates["received"].per_second(standing.traffic.received_bytes, now),
            loss=standing.loss,
        )
        if self.search is not None:
            outlook = replace(outlook, download_share=self.search.share_done, download_bytes=self.search.size_bytes)
        if session is None:
            return outlook
        return replace(
            outlook,
            run=session.manifest.name,
            phase=session.control.directive.phase,
            coordinator_online=session.control.online,
            stages=session.manifest.stages,
            run_tokens=session.run_tokens,
            budget=session.manifest.tokens,
        )
