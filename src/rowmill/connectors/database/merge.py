"""Applies staged rows to a table that has rows. A row that stays is updated in place, or left untouched."""

from collections.abc import Iterator, Mapping, Sequence

from rowmill.connectors.database.connection import Connection, Table, quoted

_IS_STORED = "position IS NULL"


class Merge:
    """Use it inside a transaction. In its statements `t` is the table, and `s` is a temporary table."""

    def __init__(self, connection: Connection, table: Table, values: Mapping[str, str], key: Sequence[str]) -> None:
        """`values` has the SQL for each written column's staged value. It and `key` use the table's column names."""
        self._connection = connection
        self._table = table
        self._values = values
        self._key = list(key)
        # The names of the columns in the temporary tables.
        self._aliases = {name: f"v{index}" for index, name in enumerate(values)}
        self._key_aliases = ", ".join(self._aliases[name] for name in key)
        self._locator_aliases = ", ".join(f"r{index}" for index in range(len(table.locators)))

    def load_rows(self, source: str) -> str:
        """Copy the rows of the FROM clause `source` to a temporary table with the table's types. Return its name."""
        return self._copy(list(self._values), source)

    def load_keys(self, source: str) -> str:
        return self._copy(self._key, source)

    def upsert(self, rows: str) -> None:
        """Give each key in `rows` exactly the rows that it has there."""
        conditions = list(self._list_key_conditions(rows))
        if self._has_repeated_key(rows, conditions):
            self._reconcile(rows, conditions, self._key, self._describe_identity_within_key())
            return
        joins = [self._match_key(nulls) for nulls in self._list_null_patterns(rows) or [()]]
        is_different = f"{self._fingerprint_stored()} <> {self._fingerprint_staged()}"
        added = f"SELECT position FROM {rows}"
        for join in joins:
            self._connection.execute(f"{self._start_update()} FROM {rows} AS s WHERE {join} AND {is_different}")
            added += f" EXCEPT SELECT s.position FROM {rows} AS s JOIN {self._aliased} ON {join}"
        self._insert(rows, added)

    def rewrite_keys(self, rows: str) -> None:
        """As `upsert`, but delete and insert every row of the keys in `rows`, which needs no comparison."""
        self.delete_keys(rows, None)
        self._insert(rows, None)

    def replace(self, rows: str) -> None:
        """Make the table equal to `rows`. Rows are identified by a unique key, or else by all their values."""
        key = self._find_written_unique_key()
        is_unidentified = " OR ".join(f"{self._aliases[name]} IS NULL" for name in key) or "1 = 1"
        identity = f"CASE WHEN {is_unidentified} THEN fingerprint ELSE '' END"
        self._reconcile(rows, ["1 = 1"], key, identity, may_lose_identity=not key and self._table.is_referenced)

    def delete_keys(self, keys: str, kept_rows: str | None) -> None:
        """Delete the rows of `keys`, except for the keys that `kept_rows` has."""
        if kept_rows:
            aliases = self._key_aliases
            kept = f"SELECT {aliases} FROM {kept_rows}"
            keys = self._connection.create_temporary_table(
                f"AS {self._select_stored(self._key)} WHERE 1 = 0 UNION ALL SELECT {aliases} FROM {keys} EXCEPT {kept}"
            )
        for condition in list(self._list_key_conditions(keys)):
            self._connection.execute(f"DELETE FROM {self._aliased} WHERE {condition}")

    def delete_other_keys(self, kept_keys: str) -> None:
        aliases = self._key_aliases
        query = f"AS {self._select_stored(self._key)} EXCEPT SELECT {aliases} FROM {kept_keys}"
        self.delete_keys(self._connection.create_temporary_table(query), None)

    def has_any_key(self, keys: str) -> bool:
        queries = [f"SELECT 1 FROM {self._aliased} WHERE {each} LIMIT 1" for each in self._list_key_conditions(keys)]
        return any(map(self._connection.fetch, queries))

    @property
    def _aliased(self) -> str:
        return f"{self._table.sql} AS t"

    def _select_stored(self, names: Sequence[str], *others: str) -> str:
        columns = [f"t.{quoted(name)} AS {self._aliases[name]}" for name in names]
        return f"SELECT {', '.join([*columns, *others])} FROM {self._aliased}"

    def _copy(self, names: Sequence[str], source: str) -> str:
        connection = self._connection
        columns = self._select_stored(names, "CAST(0 AS bigint) AS position")
        copy = connection.create_temporary_table(f"AS {columns} WHERE 1 = 0")
        values = ", ".join(self._values[name] for name in names)
        connection.execute(f"INSERT INTO {copy} SELECT {values}, position FROM {source}")
        connection.analyze(copy)
        return copy

    def _list_null_patterns(self, rows: str) -> list[tuple[str, ...]]:
        """Return each set of key columns that is null in some row.

        A null equals a null here. With one statement for each set, the database can still use an index.
        """
        tests = ", ".join(f"{self._aliases[name]} IS NULL" for name in self._key)
        return [
            tuple(name for name, is_null in zip(self._key, pattern, strict=True) if is_null)
            for pattern in self._connection.fetch(f"SELECT DISTINCT {tests} FROM {rows}")
        ]

    def _list_key_conditions(self, rows: str) -> Iterator[str]:
        """Yield disjoint conditions that together select the table's rows with a key in `rows`."""
        for nulls in self._list_null_patterns(rows):
            conditions = [f"t.{quoted(name)} IS NULL" for name in nulls]
            if others := [name for name in self._key if name not in nulls]:
                has_pattern = " AND ".join(["1 = 1", *(f"{self._aliases[name]} IS NULL" for name in nulls)])
                keys = f"SELECT {', '.join(self._aliases[name] for name in others)} FROM {rows} WHERE {has_pattern}"
                conditions.append(f"({', '.join(f't.{quoted(name)}' for name in others)}) IN ({keys})")
            yield " AND ".join(conditions)

    def _match_key(self, nulls: Sequence[str]) -> str:
        return " AND ".join(
            f"t.{quoted(name)} IS NULL AND s.{self._aliases[name]} IS NULL"
            if name in nulls
            else f"t.{quoted(name)} = s.{self._aliases[name]}"
            for name in self._key
        )

    def _has_repeated_key(self, rows: str, conditions: Sequence[str]) -> bool:
        """The table comes first in the union, so that its collations apply."""
        aliases = self._key_aliases
        parts = [f"{self._select_stored(self._key, '0 AS side')} WHERE {each}" for each in conditions or ["1 = 0"]]
        union = " UNION ALL ".join([*parts, f"SELECT {aliases}, 1 FROM {rows}"])
        query = f"SELECT 1 FROM ({union}) AS sides GROUP BY {aliases}, side HAVING count(*) > 1 LIMIT 1"
        return bool(self._connection.fetch(query))

    def _find_written_unique_key(self) -> Sequence[str]:
        return next((key for key in self._table.unique_keys if all(name in self._values for name in key)), ())

    def _describe_identity_within_key(self) -> str:
        """Return SQL that tells apart the rows of a key with several. Rows with equal results are paired in order."""
        if not (unique_key := self._find_written_unique_key()):
            return "0"
        window = f"OVER (PARTITION BY {self._key_aliases})"
        rank = f"dense_rank() OVER (ORDER BY {', '.join(self._aliases[name] for name in unique_key)})"
        return f"CASE WHEN count(*) {window} = 2 AND count(position) {window} = 1 THEN 0 ELSE {rank} END"

    def _reconcile(
        self,
        rows: str,
        conditions: Sequence[str],
        key: Sequence[str],
        identity: str,
        *,
        may_lose_identity: bool = False,
    ) -> None:
        """Make the table's rows that meet `conditions` equal to `rows`, with the fewest deletes and inserts."""
        connection = self._connection
        connection.exclude_writers(self._table)
        plan = self._plan_changes(rows, conditions, key, identity)
        locators = self._table.locators
        aliases = self._locator_aliases
        has_deletes = connection.fetch(f"SELECT 1 FROM {plan} WHERE {_IS_STORED} AND NOT is_paired LIMIT 1")
        added = f"SELECT position FROM {plan} WHERE NOT {_IS_STORED} AND NOT is_paired"
        if may_lose_identity and has_deletes and connection.fetch(f"{added} LIMIT 1"):
            raise connection.failure(
                f"other tables refer to {self._table.sql}, and the rows have none of its unique keys, so replace= "
                "cannot tell a changed row from a deleted one. Write a unique key too, or pass key= (--key)"
            )
        if self._table.is_view and connection.fetch(f"SELECT 1 FROM {plan} WHERE copy_count > 1 LIMIT 1"):
            raise connection.failure(
                f"the view {self._table.sql} has identical rows, which cannot be changed separately. Write to its table"
            )
        if has_deletes:
            deleted = f"SELECT {aliases} FROM {plan} WHERE {_IS_STORED} AND NOT is_paired"
            connection.execute(f"DELETE FROM {self._aliased} WHERE ({', '.join(locators)}) IN ({deleted})")
        pairs = connection.create_temporary_table(
            f"AS SELECT s.*, {', '.join(f'stored.r{index}' for index in range(len(locators)))} "
            f"FROM {plan} AS stored JOIN {plan} AS staged USING (row_group, ordinal) "
            f"JOIN {rows} AS s ON s.position = staged.position WHERE stored.position IS NULL"
        )
        connection.analyze(pairs)
        join = " AND ".join(f"{locator} = s.r{index}" for index, locator in enumerate(locators))
        connection.execute(f"{self._start_update()} FROM {pairs} AS s WHERE {join}")
        self._insert(rows, added)

    def _plan_changes(self, rows: str, conditions: Sequence[str], key: Sequence[str], identity: str) -> str:
        """Return a temporary table of the stored and the staged rows that have no equal row on the other side.

        A stored row has its locators, and a staged row its `position`. The two rows with the same `row_group` and
        `ordinal` are a pair, which is an update.
        """
        names = list(dict.fromkeys([*key, *self._find_written_unique_key()]))
        locators = [f"{locator} AS r{index}" for index, locator in enumerate(self._table.locators)]
        stored = self._select_stored(
            names, *locators, "CAST(NULL AS bigint) AS position", f"{self._fingerprint_stored()} AS fingerprint"
        )
        staged = [*(self._aliases[name] for name in names), *["NULL"] * len(locators), "position"]
        parts = [f"{stored} WHERE {condition}" for condition in conditions]
        parts.append(f"SELECT {', '.join(staged)}, {self._fingerprint_staged()} FROM {rows} AS s")
        identified = f"SELECT *, {identity} AS identity FROM ({' UNION ALL '.join(parts)}) AS sides"
        group = ", ".join([*(self._aliases[name] for name in key), "identity"])
        aliases = self._locator_aliases
        copy_count = "count(r0) OVER (PARTITION BY r0)" if self._table.is_view else "1"
        grouped = (
            f"SELECT {aliases}, position, fingerprint, dense_rank() OVER (ORDER BY {group}) AS row_group, "
            f"{copy_count} AS copy_count FROM ({identified}) AS identified"
        )
        columns = f"{aliases}, position, row_group, copy_count"
        compared = _pair_rows(grouped, columns, "row_group, fingerprint", aliases)
        differing = f"SELECT {columns} FROM ({compared}) AS compared WHERE NOT is_paired"
        plan = self._connection.create_temporary_table(f"AS {_pair_rows(differing, columns, 'row_group', aliases)}")
        self._connection.analyze(plan)
        return plan

    def _fingerprint_stored(self) -> str:
        return self._connection.format_row([f"t.{quoted(name)}" for name in self._values])

    def _fingerprint_staged(self) -> str:
        return self._connection.format_row([f"s.{alias}" for alias in self._aliases.values()])

    def _start_update(self) -> str:
        assignments = ", ".join(f"{quoted(name)} = s.{alias}" for name, alias in self._aliases.items())
        return f"UPDATE {self._aliased} SET {assignments}"

    def _insert(self, rows: str, positions: str | None) -> None:
        """Insert the rows whose position the query `positions` returns, or all rows for None."""
        names = ", ".join(map(quoted, self._aliases))
        query = f"SELECT {', '.join(self._aliases.values())} FROM {rows}"
        if positions:
            query += f" WHERE position IN ({positions})"
        self._connection.execute(f"INSERT INTO {self._table.sql} ({names}) {query} ORDER BY position")


def _pair_rows(query: str, columns: str, partition: str, locators: str) -> str:
    """Return a query that numbers the rows of each side in a partition, and says which have a row on the other side."""
    ordinal = f"row_number() OVER (PARTITION BY {partition}, {_IS_STORED} ORDER BY position, {locators})"
    staged_count = f"count(position) OVER (PARTITION BY {partition})"
    stored_count = f"count(*) OVER (PARTITION BY {partition}) - {staged_count}"
    is_paired = f"{ordinal} <= CASE WHEN {_IS_STORED} THEN {staged_count} ELSE {stored_count} END"
    return f"SELECT {columns}, {ordinal} AS ordinal, {is_paired} AS is_paired FROM ({query}) AS unpaired"
