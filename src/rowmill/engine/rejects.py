"""The limits on a push's rejected rows."""

from rowmill.engine.job import Job
from rowmill.engine.report import Report
from rowmill.errors import InputError


def enforce_max_rejects(job: Job, report: Report, *, is_final: bool) -> None:
    """Raise InputError beyond `job.max_rejects`. A fraction is tested only if `is_final`, before a commit."""
    limit = job.max_rejects
    if limit is None or (isinstance(limit, float) and not is_final):
        return
    if report.rejects > (limit * report.rows if isinstance(limit, float) else limit):
        raise InputError(
            f"{report.rejects:,} of the {report.rows:,} records read were rejected, and max_rejects is {limit}, so "
            f"nothing was committed. {_describe_first_reject(report)}"
        )


def explain_total_rejection(report: Report) -> str | None:
    """Return why no output may lose its rows, if every record of the push was rejected."""
    if not 0 < report.rows <= report.rejects:
        return None
    return f"all {report.rows:,} records were rejected, so nothing was changed. {_describe_first_reject(report)}"


def list_empty_targets(job: Job, report: Report) -> list[str]:
    """Return the targets of the steps that no row reached or that wrote none."""
    return [
        output.target
        for placed in job.steps()
        for output in placed.step.outputs
        if not report.outputs.get(output.name) or not report.steps[placed.position].rows_in
    ]


def _describe_first_reject(report: Report) -> str:
    first = report.first_rejects[0]
    return f"The first is {first['file']}, record {first['record']}: {first['cause'].rstrip('.')}."
