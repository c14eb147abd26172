"""Branch coverage of rowmill's Python code, from `sys.monitoring`."""

import sys
from pathlib import Path
from types import CodeType

import rowmill

_PACKAGE_DIRECTORY = str(Path(rowmill.__file__).parent)


class BranchCoverage:
    """Counts the distinct branches taken since it was created. Each branch is reported once, and then costs nothing."""

    def __init__(self) -> None:
        self.branch_count = 0
        monitoring = sys.monitoring
        events = monitoring.events
        monitoring.use_tool_id(monitoring.COVERAGE_ID, "fuzz")
        for event in (events.BRANCH_LEFT, events.BRANCH_RIGHT):
            monitoring.register_callback(monitoring.COVERAGE_ID, event, self._record_branch)
        monitoring.set_events(monitoring.COVERAGE_ID, events.BRANCH_LEFT | events.BRANCH_RIGHT)

    def _record_branch(self, code: CodeType, _source_offset: int, _destination_offset: int) -> object:
        if code.co_filename.startswith(_PACKAGE_DIRECTORY):
            self.branch_count += 1
        return sys.monitoring.DISABLE
