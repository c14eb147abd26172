"""A naive interpreter of jobs: one row at a time through the steps, on dicts, sharing no code with rowmill.

A job is a list of (condition, steps). Conditions and steps are tuples that start with their name.
"""

from collections import defaultdict


class Bad(Exception):
    pass


def to_int(text):
    if text is None:
        return None
    if not text.lstrip("-").isdigit():
        raise Bad
    return int(text)


def check_int64(number):
    if not -(2**63) <= number < 2**63:
        raise Bad
    return number


def propagate_null(formula):
    return lambda row: None if row["v"] is None else formula(row["v"])


FORMULAS = {
    "floor_by_49": propagate_null(lambda v: int(v * 49.0 // 49)),
    "overflow": propagate_null(lambda v: check_int64(v * 2**61) // 2**61),
    "quotient": propagate_null(lambda v: (v + 0.1) / 3),
    "remainder": propagate_null(lambda v: (v * 49.0 + 0.5) % 49),
    "chain": propagate_null(lambda v: v / 49 * 49 - v / 0.7 / 10),
    "is_whole": lambda row: row["v"] is not None and row["v"] * 49 / 49 == row["v"],
    "double": lambda row: None if row["v"] is None else row["v"] * 2 % 7,
    "parse": lambda row: to_int(row["t"]),
    "one": lambda row: 1,
    "key_of_v": lambda row: None if row["v"] is None else "abc"[row["v"] % 3],
    "large": lambda row: row["v"] is not None and row["v"] > 2,
    "is_a": lambda row: row["k"] == "a",
    "parsed_large": lambda row: (to_int(row["t"]) or 0) > 2,
}


class Interpreter:
    def __init__(self, job, maps):
        """`maps` holds a dict from k to v for each map's name, and is changed in place."""
        self.maps = maps
        self.outputs = defaultdict(list)
        self.rejects = []
        self.numbers = defaultdict(int)
        self.steps = []
        for condition, steps in job:
            self.steps += [(condition, False)] if condition else []
            self.steps += [(step, condition is not None) for step in steps]

    def push(self, rows):
        """A blocking step has all rows before any goes on, so the job runs in the stretches between them."""
        records, start = list(enumerate(rows, 1)), 0
        for end in [place for place, (step, _) in enumerate(self.steps) if step[0] == "sort"] + [len(self.steps)]:
            records = [(record, out) for record, row in records for out in self.walk(record, row, start, end, False)]
            if end < len(self.steps):
                records.sort(key=lambda pair: (pair[1]["v"] is None, pair[1]["v"] or 0))
            start = end + 1

    def walk(self, record, row, place, end, taken):
        if place == end:
            yield row
            return
        (name, *arguments), guarded = self.steps[place]
        results = [row]
        try:
            if name.startswith(("if_", "only_if")):
                taken = self.test(name, row, *arguments)
            elif taken or not guarded:
                results = self.apply(name, dict(row), place, *arguments)
        except Bad:
            self.rejects.append(record)
            return
        for result in results:
            yield from self.walk(record, result, place + 1, end, taken)

    def test(self, name, row, argument):
        if name == "only_if":
            return FORMULAS[argument](row)
        table = self.maps[argument]
        found = row["k"] in table
        equal = found and table[row["k"]] == row["v"]
        if name == "if_dup":
            table[row["k"]] = row["v"]
        return {"if_miss": not found, "if_match": equal, "if_diff": found and not equal}.get(name, found)

    def apply(self, name, row, place, *arguments):
        if name == "stop":
            return []
        if name == "explode":
            return [row | {"t": part} for part in (row["t"].split(" ") if row["t"] is not None else [None])]
        if name == "set":
            row[arguments[0]] = FORMULAS[arguments[1]](row)
        elif name == "write":
            if arguments[0] == "narrow" and len(row["t"] or "") > 1:
                raise Bad
            self.outputs[arguments[0]].append(row)
        elif name == "row_number":
            self.numbers[place] += 1
            row["n"] = self.numbers[place]
        elif name == "get":
            row[arguments[1] + "v"] = self.maps[arguments[0]].get(row["k"])
        else:
            self.write_map(name, self.maps[arguments[0]], row["k"], row["v"])
        return [row]

    def write_map(self, name, table, key, value):
        if name == "delete":
            table.pop(key, None)
        elif name == "put" or (name == "put_if_absent" and key not in table):
            table[key] = value
        elif name != "put_if_absent":
            known = [one for one in (table.get(key), 1 if name == "count" else value) if one is not None]
            table[key] = {"min": min, "max": max}.get(name, sum)(known) if known else None
