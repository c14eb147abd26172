"""Which version of which state a keyed table holds, when it is written downstream of `changes`."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from rowmill.connectors.database.connection import Connection, Table
from rowmill.connectors.database.database import Commits, has_rows
from rowmill.errors import OutputError
from rowmill.storage.delivery import Mirror

_MARKER_TEXT = re.compile(r"(\w+) (\w+) (\w+) (rows|empty) (\w+)")
_NO_PARTIAL_PUSH = "none"
_UNIDENTIFIED = "unidentified"


@dataclass(frozen=True)
class _Marker:
    state_id: str
    state_location: str
    token: str
    has_rows: bool
    # The input from which a push with a limit or a sample has written rows that the state does not have.
    partial_content: str = _NO_PARTIAL_PUSH

    def to_text(self) -> str:
        size = "rows" if self.has_rows else "empty"
        return f"{self.state_id} {self.state_location} {self.token} {size} {self.partial_content}"


def name_mirror_owner(table: Table) -> str:
    return f"mirror {table.sql}"


class MirrorMarkers:
    """A table's markers, one for each state that writes to it. Use it inside a transaction."""

    def __init__(self, connection: Connection, table: Table, name: str, mirror: Mirror) -> None:
        self._connection = connection
        self._table = table
        self._name = name
        self._mirror = mirror
        matches = filter(None, map(_MARKER_TEXT.fullmatch, Commits(connection).list_marks(name_mirror_owner(table))))
        markers = [_Marker(match[1], match[2], match[3], match[4] == "rows", match[5]) for match in matches]
        self._has_rows = has_rows(connection, table)
        self._state_marker = next((marker for marker in markers if marker.state_id == mirror.state_id), None)
        others = [marker for marker in markers if marker is not self._state_marker]
        self._had_lost_state = any(marker.state_location == mirror.state_location for marker in others)
        # The other feeds that write their own keys to this table.
        self._others = [marker for marker in others if marker.state_location != mirror.state_location]

    @property
    def is_shared(self) -> bool:
        return bool(self._others) and self._has_rows

    @property
    def is_replaced(self) -> bool:
        """Whether the keys that the push does not write are to be deleted."""
        return self._mirror.full_refresh and self._mirror.next_token is not None and not self.is_shared

    def verify(self, has_common_keys: Callable[[], bool] = lambda: False) -> None:
        """Raise OutputError if writing only the changes would leave the table unequal to the feed.

        `has_common_keys` returns whether the table has a key of the staged rows.
        """
        if self._state_marker is None and self.is_shared and self._mirror.gets_deletes and has_common_keys():
            # The markers are those of this feed's earlier state in another directory.
            self._others = []
            self._had_lost_state = True
        if not self._mirror.full_refresh and (finding := self._find_mismatch()):
            raise OutputError(
                f"The {self._name} does not match the state {self._mirror.state_name}: {finding}. Nothing was changed. "
                "To make the table equal to this delivery, pass full_refresh=True (--full-refresh)."
            )

    def _find_mismatch(self) -> str | None:
        mirror = self._mirror
        state_marker = self._state_marker
        if mirror.is_initial and not self._has_rows:
            return None
        if state_marker is None:
            if not mirror.gets_deletes:
                return None
            if self._had_lost_state:
                return "it was written from another state, which may have been lost"
            if mirror.is_initial or (mirror.is_migrated and self._has_rows):
                return None
            return "it has not received the state's earlier versions"
        if state_marker.has_rows and not self._table.columns:
            return "it was dropped"
        if state_marker.has_rows and not self._has_rows and mirror.gets_deletes:
            return "it was emptied"
        if state_marker.token not in mirror.accepted_tokens:
            return "it holds another version, as it does after a rollback or after the state was restored from a copy"
        if mirror.gets_deletes and state_marker.partial_content not in (_NO_PARTIAL_PUSH, mirror.content):
            return "a push with a limit or a sample wrote rows of another input to it"
        return None

    def store(self, table: Table, *, has_written_rows: bool) -> None:
        """Record what `table` holds once the transaction commits."""
        mirror = self._mirror
        if mirror.next_token is not None:
            state_marker = _Marker(
                mirror.state_id, mirror.state_location, mirror.next_token, has_rows(self._connection, table)
            )
        elif self._state_marker is not None and has_written_rows:
            state_marker = replace(self._state_marker, partial_content=mirror.content or _UNIDENTIFIED)
        else:
            return
        # The markers of the other feeds stay even if their rows are gone, so that their next push notices.
        others = self._others if self._has_rows else [replace(marker, token="gone") for marker in self._others]
        commits = Commits(self._connection)
        commits.clear(name_mirror_owner(table))
        commits.add(name_mirror_owner(table), [marker.to_text() for marker in (*others, state_marker)])
