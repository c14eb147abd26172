"""The deliveries that a cluster's topics have received, as notes on the offsets of one group for each record key."""

from collections.abc import Collection, Mapping

from confluent_kafka import TopicPartition

from rowmill.connectors.kafka.cluster import Cluster
from rowmill.connectors.kafka.receipts import Receipt, note, transactional_id
from rowmill.storage.delivery import Delivery, DeliveryRecord, RowDigest

# Each group costs a client and a request. The keys are digests, so the lowest ones are a uniform sample of the files.
_MAX_GROUPS_WRITTEN = 16
_MAX_GROUPS_READ = 256
# Brokers accept 4096 bytes in a note by default.
_MAX_RECORDS_IN_NOTE = 24


class DeliveryLog:
    """Reads which topics have the delivery. The caller has fenced the other producers of this delivery."""

    def __init__(self, cluster: Cluster, delivery: Delivery, targets: Mapping[str, tuple[str, bool]]) -> None:
        """`targets` has the output's target, and whether it has a key, by topic."""
        self._cluster = cluster
        self._delivery = delivery
        self.skipped_topics: set[str] = set()
        # The notes to commit with the messages, by group. Those of a repeat are renewed, since they expire.
        self.offsets: dict[str, list[TopicPartition]] = {}
        stored = self._read_records(targets)
        for topic, (target, is_keyed) in targets.items():
            records = stored[topic] or self._infer_records(topic, target)
            is_legacy_repeat = not records and self._has_legacy_marker(topic)
            new_records = delivery.admit(target, f"Topic {topic}", records, is_keyed=is_keyed)
            if new_records is None or is_legacy_repeat:
                self.skipped_topics.add(topic)
                delivery.set_skipped(target, True)
            self._add_offsets(topic, [*records, *(new_records or ())])

    def _read_records(self, topics: Collection[str]) -> dict[str, list[DeliveryRecord]]:
        records: dict[str, list[DeliveryRecord]] = {topic: [] for topic in topics}
        for key in self._delivery.lookup_keys[:_MAX_GROUPS_READ]:
            for topic in topics:
                text = note(self._cluster, _name_group(key), topic) or ""
                records[topic] += DeliveryRecord.parse_all(text.splitlines())
            self._cluster.close_offset_client(_name_group(key))
        return records

    def _infer_records(self, topic: str, target: str) -> list[DeliveryRecord]:
        """The state of `changes` remembers the topics of a version after their notes have expired."""
        delivery = self._delivery
        version = delivery.feed_version
        if version is None or target not in version.written_targets or not self._cluster.has_had_messages(topic):
            return []
        unknown_rows = RowDigest(1, 0)
        return [DeliveryRecord(delivery.lookup_keys[0], delivery.id_digest, delivery.label_digest, unknown_rows)]

    def _has_legacy_marker(self, topic: str) -> bool:
        delivery = self._delivery
        legacy_id = delivery.compute_legacy_id() if delivery.may_repeat_legacy_delivery else None
        if legacy_id is None:
            return False
        return note(self._cluster, transactional_id(legacy_id), topic) is not None

    def _add_offsets(self, topic: str, records: list[DeliveryRecord]) -> None:
        lookup_keys = set(self._delivery.lookup_keys)
        keys = sorted({record.key for record in records}, key=lambda key: (key not in lookup_keys, key))
        for key in keys[:_MAX_GROUPS_WRITTEN]:
            texts = [record.to_text() for record in records if record.key == key]
            marker = Receipt(_name_group(key), "\n".join(texts[-_MAX_RECORDS_IN_NOTE:]))
            self.offsets.setdefault(marker.name, []).extend(marker.offsets([topic]))


def _name_group(key: str) -> str:
    return f"rowmill-delivery-{key}"
