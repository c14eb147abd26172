"""A push on a stream: it goes on from its checkpoint, and commits every few seconds."""

import math
import signal
import threading
import time
from collections.abc import Collection, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from rowmill.engine.attempts import Attempts
from rowmill.engine.batch import Batch
from rowmill.engine.checkpoint import Checkpoint, between_copies, copy_name
from rowmill.engine.context import Context, give_notice
from rowmill.engine.held import Idle
from rowmill.engine.motion import Motion
from rowmill.errors import JobError, RError, WorkerError
from rowmill.storage.commit import MovedError, Transaction
from rowmill.storage.delivery import Delivery
from rowmill.streams import Follower, InterruptedStreamError, Stream, StreamSource

# The longest that a request to stop goes unseen while there is nothing to read.
_IDLE_SECONDS = 0.1
_PAUSE_SECONDS = 0.2
# After an interruption, steps take no chance of another for this many commits.
_CAREFUL_COMMITS = 30


class _StoppedEarly(Exception):
    """The job was asked to stop before it knew its columns, so it has nothing that it could commit."""


def follow(attempts: Attempts, source: StreamSource, read: Collection[Path]) -> None:
    for placed in attempts.job.steps():
        if source.follow and placed.step.needs_end:
            raise JobError(f"In {placed}: it has to see the input end, and a topic that is followed never does.")
    stop = threading.Event()
    with ExitStack() as whole:
        if source.follow and threading.current_thread() is threading.main_thread():
            whole.enter_context(_set_by_signals(stop))
        following = _Following(attempts, source, read, stop, whole)
        while cause := following.attempt():
            give_notice(attempts.report, f"{cause} Going on from the last commit.", again=True)
            time.sleep(_PAUSE_SECONDS)


@contextmanager
def _set_by_signals(stop: threading.Event) -> Iterator[None]:
    """The first SIGTERM or Ctrl-C asks for a last commit. A second does what it otherwise would."""
    earlier = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}

    def restore() -> None:
        for number, handler in earlier.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def ask(*_: object) -> None:
        stop.set()
        restore()

    for number, handler in earlier.items():
        if handler is not signal.SIG_IGN:
            signal.signal(number, ask)
    try:
        yield
    finally:
        restore()


class _Following:
    """The stream stays connected from one attempt to the next, since leaving a group would disturb the other copies."""

    def __init__(
        self, attempts: Attempts, source: StreamSource, read: Collection[Path], stop: threading.Event, whole: ExitStack
    ) -> None:
        job, options = self._job, self._options = attempts.job, attempts.options
        assert options.checkpoint is not None
        self._attempts, self._source, self._report, self._read = attempts, source, attempts.report, read
        self._folder, self._stop, self._whole = options.checkpoint, stop, whole
        self._states = [*job.states(), *(f for one in job.outputs() for f in one.continued(new_push=True).states)]
        remembers = self._states or any(placed.step.remembers for placed in job.steps())
        self._is_shared = not remembers and source.keeps_position_for(job.outputs())
        self._needs_end = any(placed.step.needs_end for placed in job.steps())
        self._stream: Stream | None = None
        self._due = time.monotonic()
        self._careful_until = 0

    def attempt(self) -> str | None:
        """None if the push is over, or else why the work since the last commit is void."""
        try:
            if self._attempts.make(self._run):
                return None
            cause = "A row was compared with one that was then rejected."
        except InterruptedStreamError as error:
            cause = str(error)
            if self._stream:
                self._stream.interrupted(error)
        except MovedError as error:
            cause = f"{error.path} changed before the commit."
        except _StoppedEarly, RError, WorkerError:
            # A service manager may have sent its signal to R and the other processes too.
            if not self._is_stopping():
                raise
            return None
        self._careful_until = self._report.commits + _CAREFUL_COMMITS
        return cause

    def _run(self, context: Context) -> None:
        dry_run = self._options.dry_run
        checkpoint = self._open_checkpoint(context)
        stream = self._connect(checkpoint, context)
        stream.seek(checkpoint.position)
        is_fresh = checkpoint.position is None
        if self._is_stopping() or (stream.ended and not is_fresh):
            return
        if not stream.columns.schema and not self._source.follow:
            context.notice(f"{stream.name} has no message with a value yet, so there is nothing to do.")
            return
        states = list(context.states.values())
        full_refresh = self._options.full_refresh and not self._report.commits
        context.delivery = Delivery(stream.name, is_stream=True, full_refresh=full_refresh, notice=context.notice)
        transaction = context.enter(
            Transaction(states, self._read, self._owner, context.announce, self._is_stopping, context.delivery)
        )
        context.on_exit(context.outputs.abort)
        context.carried_over = checkpoint.carried | context.carried_over
        context.outputs.is_resumed, context.outputs.has_committed = not is_fresh, self._report.commits > 0
        is_traceless = not (dry_run or self._needs_end or any(output.at_least_once for output in self._job.outputs()))
        with Motion(self._job, [stream], context, None if dry_run else transaction, None, checkpoint.records) as motion:
            # The first commit is made with or without rows. It shows that the outputs can be written.
            while True:
                context.may_redo = is_traceless and self._report.commits >= self._careful_until
                self._move_until_due(stream, motion)
                if self._needs_end:
                    motion.finish()
                self._commit(stream, motion, transaction, context, checkpoint)
                while not self._is_over(stream, motion) and not stream.wait(_IDLE_SECONDS):
                    pass
                if self._is_over(stream, motion):
                    break
                motion.open_outputs()
        if not self._needs_end:
            motion.finish()

    def _open_checkpoint(self, context: Context) -> Checkpoint:
        ask, dry_run = self._job.create_commit_query(), self._options.dry_run
        if self._is_shared:
            with between_copies(self._folder, ask) as state:
                return Checkpoint.of(state, dry_run)
        context.lock([self._folder, *self._states], ask)
        return Checkpoint.of(context.state(self._folder), dry_run)

    def _connect(self, checkpoint: Checkpoint, context: Context) -> Stream:
        if self._stream is None:
            dry_run, self._owner = self._options.dry_run, checkpoint.identity
            if self._is_shared and not dry_run:
                self._owner += "-" + self._whole.enter_context(copy_name(self._folder))
            follower = Follower(
                checkpoint.identity,
                self._is_shared,
                dry_run,
                self._options.commit_seconds,
                context.announce,
                self._is_stopping,
                self._job.outputs(),
                any(placed.step.takes_updates(True) for placed in self._job.steps())
                or any(output.is_keyed for output in self._job.outputs()),
            )
            self._stream = self._whole.enter_context(closing(self._source.connect(follower)))
        return self._stream

    def _is_stopping(self) -> bool:
        until = self._options.until
        return self._source.follow and (self._stop.is_set() or (until is not None and until.is_set()))

    def _is_over(self, stream: Stream, motion: Motion) -> bool:
        return self._is_stopping() or stream.ended or motion.select.left == 0

    def _move_until_due(self, stream: Stream, motion: Motion) -> None:
        # Counted from when the last commit was due, but a slow commit still leaves some time for rows.
        seconds = math.inf if self._needs_end else self._options.commit_seconds
        due = self._due = max(self._due + seconds, time.monotonic() + seconds / 4)
        while True:
            with closing(self._burst(stream, motion, due)) as batches:
                motion.move(batches)
            while not self._is_over(stream, motion) and (left := due - time.monotonic()) > 0:
                if stream.wait(min(left, _IDLE_SECONDS)):
                    break
            else:
                return

    def _burst(self, stream: Stream, motion: Motion, due: float) -> Generator[Batch]:
        """Ends when the stream has caught up, so that no row waits in the pipeline for the next."""
        while True:
            left = motion.select.left
            sizes = [size for size in (self._job.batch_rows, left) if size is not None]
            with closing(motion.inputs.batches(min(sizes, default=None))) as batches:
                for batch in batches if left != 0 else ():
                    yield batch
                    # With a limit, a block is counted before the next is taken, so no message is taken and not used.
                    if left is not None or self._is_stopping() or (time.monotonic() >= due and not motion.is_looking):
                        break
            if stream.ended or motion.select.left == 0 or not (motion.is_looking or self._needs_end):
                return
            if self._is_stopping():
                raise _StoppedEarly
            yield from self._pause(stream, motion, limited=left is not None)

    def _pause(self, stream: Stream, motion: Motion, limited: bool) -> Iterator[Batch]:
        """Pushes the batches in the pipeline along, to a step that is looking or to the count for the limit."""
        if limited or not stream.wait(_IDLE_SECONDS):
            yield Idle(motion.inputs.empty)
        while limited and motion.select.ledger.blocks < motion.inputs.blocks:
            yield Idle(motion.inputs.empty)

    def _commit(
        self, stream: Stream, motion: Motion, transaction: Transaction, context: Context, checkpoint: Checkpoint
    ) -> None:
        motion.stage()
        if not self._options.dry_run:
            position, records = stream.position(), context.ledger.records
            reached = Checkpoint(checkpoint.identity, position, records, context.to_carry)
            if not self._is_shared:
                reached.stage(context.state(self._folder))
            stream.join(transaction)
            transaction.commit()
            transaction.advance()
            stream.committed()
            if self._is_shared and not self._report.commits:
                with between_copies(self._folder, None) as state:
                    reached.save(state)
        motion.committed()
        self._attempts.committed()
