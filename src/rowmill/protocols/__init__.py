"""The contracts between the engine and its steps, inputs, outputs and runners.

A description (`Step`, `Source`, `Output`) is frozen and holds no open resource. Its `open` makes the running object
(`Operator`, `Reader`, `Sink`) for one push.
"""

from rowmill.protocols.inputs import Block, InputPart, Parsed, Reader, Source, Unreadable
from rowmill.protocols.outputs import (
    DELETE,
    KEEP,
    REPLAYED,
    Output,
    Send,
    Sink,
    Staging,
    name_exclusion_column,
    name_original_key_prefix,
)
from rowmill.protocols.runners import Cluster, Pool, Runner
from rowmill.protocols.steps import (
    Condition,
    Kind,
    Needs,
    Operator,
    Outlet,
    Placed,
    Resident,
    RowFailure,
    Run,
    SharedTable,
    Step,
)

__all__ = [
    "DELETE",
    "KEEP",
    "REPLAYED",
    "Block",
    "Cluster",
    "Condition",
    "InputPart",
    "Kind",
    "Needs",
    "Operator",
    "Outlet",
    "Output",
    "Parsed",
    "Placed",
    "Pool",
    "Reader",
    "Resident",
    "RowFailure",
    "Run",
    "Runner",
    "Send",
    "SharedTable",
    "Sink",
    "Source",
    "Staging",
    "Step",
    "Unreadable",
    "name_exclusion_column",
    "name_original_key_prefix",
]
