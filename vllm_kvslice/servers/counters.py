"""This module parses and sums the counters that a server publishes at `/metrics`."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

_Series = tuple[str, frozenset[tuple[str, str]]]  # a name and its labels


@dataclass(frozen=True)
class Counters:
    values: dict[_Series, float]

    @classmethod
    def parse(cls, text: str) -> "Counters":
        from prometheus_client.parser import text_string_to_metric_families

        return cls(
            {
                (sample.name, frozenset(sample.labels.items())): sample.value
                for family in text_string_to_metric_families(text)
                for sample in family.samples
            }
        )

    @classmethod
    def sum(cls, parts: Iterable["Counters"]) -> "Counters":
        values: Counter[_Series] = Counter()
        for part in parts:
            values.update(part.values)
        return cls(dict(values))

    def since(self, earlier: "Counters") -> "Counters":
        return Counters({s: value - earlier.values.get(s, 0) for s, value in self.values.items()})

    def total(self, name: str) -> float | None:
        """Return the sum over all labels, or None if the server does not have the metric."""
        values = [value for (each, _), value in self.values.items() if each == name]
        return sum(values) if values else None

    def by(self, name: str, label: str, **where: str) -> dict[str, int]:
        """Sum the series that match `where` by the value of `label`, and leave out zeros."""
        counts: Counter[str] = Counter()
        for (each, labels), value in self.values.items():
            if each == name and labels >= where.items():
                counts[dict(labels).get(label, "")] += round(value)
        return dict((+counts).most_common())

    def info(self, name: str) -> dict[str, str] | None:
        """Return the labels of an info metric."""
        return next((dict(labels) for each, labels in self.values if each == name), None)

    def cache_config(self, name: str) -> str:
        return (self.info("vllm:cache_config_info") or {}).get(name, "")
