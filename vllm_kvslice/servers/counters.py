"""What a server says on `/metrics`."""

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
        values: dict[_Series, float] = {}
        for part in parts:
            for series, value in part.values.items():
                values[series] = values.get(series, 0) + value
        return cls(values)

    def since(self, earlier: "Counters") -> "Counters":
        return Counters({s: value - earlier.values.get(s, 0) for s, value in self.values.items()})

    def total(self, name: str) -> float | None:
        """Summed over all labels. None if the server does not have the metric."""
        values = [value for (each, _), value in self.values.items() if each == name]
        return sum(values) if values else None

    def by(self, name: str, label: str, **where: str) -> dict[str, int]:
        """The counts above zero for each value of `label`, among the series that match `where`."""
        counts: Counter[str] = Counter()
        for (each, labels), value in self.values.items():
            if each == name and labels >= where.items():
                counts[dict(labels).get(label, "")] += round(value)
        return dict((+counts).most_common())

    def info(self, name: str) -> dict[str, str] | None:
        """The labels of a metric that exists only to carry them."""
        return next((dict(labels) for each, labels in self.values if each == name), None)
