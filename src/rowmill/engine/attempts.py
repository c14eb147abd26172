"""Doing a push's work since its last commit again, with what the steps learned on the way."""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from rowmill.engine.context import Context
from rowmill.engine.job import Job, PushOptions
from rowmill.engine.report import Report, StepReport
from rowmill.streams import GotAheadError


class Attempts:
    def __init__(self, job: Job, options: PushOptions, reads_topic: bool) -> None:
        self.job, self.options, self._reads_topic = job, options, reads_topic
        self.report = self._new_report()
        self._committed: Report | None = None
        self._learned: dict[str, dict[str, Any]] = {}

    def make(self, work: Callable[[Context], None], can_redo: Callable[[], bool] = lambda: True) -> bool:
        """False if a step got ahead of a reject, and will not in the next attempt. Any other failure is raised.

        Either way the report is then as it was at the last commit, but for its notices.
        """
        cleanup = ExitStack()
        context = Context(self.report, self.job, self.options, self._reads_topic, cleanup)
        context.carried_over = earlier = self._learned
        try:
            with cleanup:
                work(context)
        except Exception as error:
            self._learned = earlier | context.all_learned()
            vars(self.report).update(
                vars(copy.deepcopy(self._committed) or self._new_report()), notices=self.report.notices
            )
            if isinstance(error, GotAheadError) and (context.may_redo or self._learned != earlier) and can_redo():
                return False
            raise
        return True

    def committed(self) -> None:
        self.report.commits += 1
        self._committed = copy.deepcopy(self.report)

    def _new_report(self) -> Report:
        steps = [StepReport.of(placed) for placed in self.job.steps()]
        return Report(self.job.label, steps, dry_run=self.options.dry_run)
