"""One push from start to commit."""

import functools
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from rowmill.engine.attempts import Attempts
from rowmill.engine.bursts import LookFirst, Progress
from rowmill.engine.context import Context
from rowmill.engine.delivery import InputGuard, identify_delivery
from rowmill.engine.job import Job, PushOptions
from rowmill.engine.motion import Motion
from rowmill.engine.rejects import explain_total_rejection, list_empty_targets
from rowmill.engine.report import Report
from rowmill.errors import InputError, JobError, require_usable_polars
from rowmill.protocols import Source
from rowmill.storage.commit import Transaction
from rowmill.storage.delivery import AlreadyApplied
from rowmill.streams import StreamSource
lazy from rowmill.engine.follow import follow
lazy from rowmill.engine.resume import SavedProgress


def push(job: Job, sources: Sequence[Source], options: PushOptions) -> Report:
    start = time.perf_counter()
    require_usable_polars()
    input_paths = _resolve_paths([path for source in (*sources, *job.list_sources()) for path in source.files or ()])
    _refuse_overlap(job, options, input_paths)
    streams = [source for source in sources if isinstance(source, StreamSource)]
    attempts = Attempts(job, options, reads_topic=bool(streams))
    if streams and options.checkpoint:
        if len(sources) > 1:
            raise JobError("A checkpoint holds the position in one topic. Give that topic as the only input.")
        if options.delivery is not None or options.force:
            raise JobError("delivery= and force= do not apply to a topic with a checkpoint, which has a position.")
        follow(attempts, streams[0], input_paths)
    elif any(stream.follow for stream in streams):
        raise JobError("Following a topic needs checkpoint= (--checkpoint), a folder that keeps the job's position.")
    else:
        deliver = functools.partial(_deliver, job, sources, input_paths)
        while not attempts.make(deliver, lambda: _can_start_again(job, sources)):
            pass
    attempts.report.seconds = time.perf_counter() - start
    return attempts.report


def _resolve_paths(files: Sequence[Path]) -> set[Path]:
    """Each directory is resolved once, since a glob may match very many files."""
    resolve_directory = functools.cache(Path.resolve)
    return {file.resolve() if file.is_symlink() else resolve_directory(file.parent) / file.name for file in files}


def _can_start_again(job: Job, sources: Sequence[Source]) -> bool:
    can_read = all(isinstance(source, StreamSource) or source.list_parts() is not None for source in sources)
    return can_read and not any(output.at_least_once for output in job.outputs())


def _deliver(job: Job, sources: Sequence[Source], input_paths: set[Path], context: Context) -> None:
    """Read the inputs to their end, and commit once."""
    options = context.options
    states = context.lock(job.states(), job.create_commit_query())
    guard = InputGuard([*sources, *job.list_sources()])
    context.delivery = identify_delivery(job, sources, options, context.notice)
    progress = Progress() if options.cluster is None else LookFirst()
    if options.checkpoint is not None and not options.dry_run:
        progress = SavedProgress(job, sources, context)
    transaction = context.enter(Transaction(states, input_paths, notice=context.announce, delivery=context.delivery))
    context.on_exit(context.outputs.abort)
    try:
        motion = _run_steps(job, sources, context, transaction, progress)
    except AlreadyApplied:
        context.report.outputs = dict.fromkeys(context.report.outputs, 0)
        context.report.already_applied = True
        context.notice(
            "An earlier release applied this delivery and kept no version to compute it again from, so the outputs "
            "were left as they are. To apply it as a new delivery, pass force=True (--force)."
        )
    except InputError:
        guard.require_unchanged()  # A file that is being written is the cause of a malformed record in it.
        raise
    else:
        guard.require_unchanged()
        if not options.dry_run:
            transaction.commit()
        motion.committed()
        context.report_delivery()
    progress.clear()


def _run_steps(
    job: Job, sources: Sequence[Source], context: Context, transaction: Transaction, progress: Progress
) -> Motion:
    """Take all rows through the job, and stage its outputs and state."""
    if cluster := context.cluster:
        sources = [source.spread(cluster.of_fixed_size() if progress.saves_batches else cluster) for source in sources]
    readers = [reader for source in sources for reader in source.open(context.notice)]
    motion = Motion(job, readers, context, None if context.dry_run else transaction, progress)
    with closing(motion.inputs.batches(job.batch_rows, joins=True)) as batches, motion:
        motion.move(batches)
        motion.finish()
        if reason := explain_total_rejection(context.report):
            context.delivery.protected_targets = dict.fromkeys(list_empty_targets(job, context.report), reason)
        motion.stage()
    return motion


def _refuse_overlap(job: Job, options: PushOptions, input_paths: set[Path]) -> None:
    for output in job.outputs():
        if output.file and output.file.resolve() in input_paths:
            raise JobError(f"{output.name} is both an input and an output. Write to another file.")
    if job.rejects and sum(output.target == job.rejects.target for output in job.outputs()) > 1:
        raise JobError(f"{job.rejects.name} is both an output and the place for rejects. Give each its own.")
    if options.checkpoint and options.checkpoint.resolve() in map(Path.resolve, job.states()):
        raise JobError(f"{options.checkpoint} is both the checkpoint and a step's state. Give each its own folder.")
