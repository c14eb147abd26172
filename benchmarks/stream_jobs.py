"""One job in each tool: JSON in, filter, derive a field, JSON out. It runs until it is killed.

python stream_jobs.py TOOL SERVERS SOURCE TARGET SECONDS COPY ADDRESSES, in an empty folder. The peers need older
libraries than rowmill, so each function imports its own.
"""

import datetime
import sys
from pathlib import Path

# As rowmill sets them for itself.
CONSUMER = {
    "fetch.queue.backoff.ms": 10,
    "fetch.wait.max.ms": 50,
    "max.partition.fetch.bytes": 4 << 20,
    "socket.nagle.disable": True,
}
PRODUCER = {"batch.num.messages": 100_000, "retry.backoff.ms": 10, "socket.nagle.disable": True}


def rowmill(servers, source, target, seconds, copy, addresses):
    import polars as pl

    import rowmill as rm

    job = (
        rm.Pusher()
        .only_if(pl.col("quantity") <= 2, rm.stop())
        .always((pl.col("price") * pl.col("quantity")).alias("total"), rm.write(f"kafka://{servers}/{target}"))
    )
    orders = rm.read(f"kafka://{servers}/{source}", follow=True, group=target)
    job.push(orders, checkpoint="checkpoint", commit_seconds=seconds)


def quix(servers, source, target, seconds, copy, addresses):
    from quixstreams import Application

    app = Application(
        broker_address=servers,
        consumer_group=target,
        auto_offset_reset="earliest",
        processing_guarantee="exactly-once",
        commit_interval=seconds,
        consumer_poll_timeout=0.01,
        consumer_extra_config=CONSUMER,
        producer_extra_config=PRODUCER | {"linger.ms": 50, "queue.buffering.max.messages": 0},
        loglevel="ERROR",
        state_dir=f"state-{copy}",  # Copies that start together fail to make the same one.
    )

    def add_total(order):
        order["total"] = order["price"] * order["quantity"]

    orders = app.dataframe(app.topic(source)).filter(lambda order: order["quantity"] > 2)
    orders.update(add_total).to_topic(app.topic(target))
    app.run()


def bytewax(servers, source, target, seconds, copy, addresses):
    """At least once, which is the most that it offers for a topic."""
    import bytewax.operators as op
    import orjson
    from bytewax._bytewax import cli_main
    from bytewax.connectors.kafka import KafkaSink, KafkaSinkMessage, KafkaSource
    from bytewax.dataflow import Dataflow
    from bytewax.recovery import RecoveryConfig, init_db_dir

    def totals(messages):
        found = []
        for message in messages:
            order = orjson.loads(message.value)
            if order["quantity"] > 2:
                order["total"] = order["price"] * order["quantity"]
                found.append(KafkaSinkMessage(None, orjson.dumps(order)))
        return found

    flow = Dataflow("orders")
    messages = op.input("read", flow, KafkaSource([servers], [source], add_config=CONSUMER, batch_size=10_000))
    sink = KafkaSink([servers], target, add_config=PRODUCER | {"enable.idempotence": True})
    op.output("write", op.flat_map_batch("totals", messages, totals), sink)
    recovery = Path(f"recovery-{copy}")
    recovery.mkdir()
    if copy == 0:
        init_db_dir(recovery, 1)
    cli_main(
        flow,
        process_id=copy if len(addresses) > 1 else None,
        addresses=addresses if len(addresses) > 1 else None,
        epoch_interval=datetime.timedelta(seconds=seconds),
        recovery_config=RecoveryConfig(recovery),
    )


if __name__ == "__main__":
    tool, servers, source, target, seconds, copy, addresses = sys.argv[1:]
    globals()[tool](servers, source, target, float(seconds), int(copy), addresses.split(","))
