"""Logging a warning about a run's data or result once, and collecting all such warnings for `summary.json`."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager

log = logging.getLogger(__name__)

_data_log = logging.getLogger("fedgraph.data")
_lock = threading.Lock()


class WarningCollector(logging.Handler):
    """Keeps the text of each warning that is logged under `fedgraph.data`.

    Attributes:
        sentences: The distinct warnings, in the order in which they came.
    """

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.sentences: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        if (sentence := record.getMessage()) not in self.sentences:
            self.sentences.append(sentence)


@contextmanager
def collecting() -> Iterator[list[str]]:
    """Yield a list that gains the warnings about data that any thread logs within the `with` block."""
    collector = WarningCollector()
    _data_log.addHandler(collector)
    try:
        yield collector.sentences
    finally:
        _data_log.removeHandler(collector)


def tell(sentence: str) -> None:
    """Log `sentence` as a warning, unless the run that is being collected has said it already."""
    with _lock:
        collectors = [handler for handler in _data_log.handlers if isinstance(handler, WarningCollector)]
        if not collectors or sentence not in collectors[-1].sentences:
            log.warning("%s", sentence)
