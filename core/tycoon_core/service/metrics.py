"""What a process counts and times, and its figures in Prometheus's format.

Anyone who reaches a port may read them, so no label holds a user's text: each has a few values that the code
fixes. Counting is plain arithmetic, and the library that writes the format is loaded by the first scrape.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

if TYPE_CHECKING:
    from prometheus_client.core import Metric

MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_BOUNDS_S = (0.00025, 0.001, 0.0025, 0.01, 0.025, 0.1, 0.25, 1, 2.5, 10)


class Timings:
    def __init__(self) -> None:
        self.counts = [0] * (len(_BOUNDS_S) + 1)
        self.total_s = 0.0

    def add(self, seconds: float) -> None:
        self.counts[bisect_left(_BOUNDS_S, seconds)] += 1
        self.total_s += seconds


class Figure(NamedTuple):
    """`values` is one value, or one for each value of the label, or for each tuple of the labels' values."""

    name: str
    meaning: str
    values: float | Timings | Mapping[Any, float] | Mapping[Any, Timings]
    labels: tuple[str, ...] = ()
    kind: Literal["gauge", "counter", "histogram"] = "gauge"


# These belong to the process, so that they go on counting as it changes between standing by and leading.
requests = defaultdict[tuple[str, int], int](int)
request_times = defaultdict[str, Timings](Timings)
events = Counter[str]()
syncs = Timings()


def render(figures: Iterable[Figure]) -> bytes:
    from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
    from prometheus_client.registry import Collector

    class Figures(Collector):
        def collect(self) -> Iterator["Metric"]:
            return map(_family, figures)

    registry = CollectorRegistry()
    registry.register(Figures())
    ProcessCollector(registry=registry)
    return generate_latest(registry)


def _family(figure: Figure) -> "Metric":
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

    kinds = {"gauge": GaugeMetricFamily, "counter": CounterMetricFamily, "histogram": HistogramMetricFamily}
    family = kinds[figure.kind](f"tycoon_{figure.name}", figure.meaning, labels=figure.labels)
    for key, value in figure.values.items() if isinstance(figure.values, Mapping) else [((), figure.values)]:
        labels = list(map(str, key if isinstance(key, tuple) else [key]))
        if isinstance(value, Timings):
            buckets = zip(
                [*(str(float(each)) for each in _BOUNDS_S), "+Inf"], accumulate(value.counts), strict=True
            )
            family.add_metric(labels, list(buckets), value.total_s)
        else:
            family.add_metric(labels, value)
    return family  # type: ignore[no-any-return]
