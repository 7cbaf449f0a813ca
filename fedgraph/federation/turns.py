"""Which of a simulation's clients may work at once."""

import threading
import time

# Work shorter than this is mostly Python, and a second thread would only fight the first for the GIL.
_BRIEF_SECONDS = 0.05


class Turns(threading.Semaphore):
    """Up to `size` holders. While turns are brief, there is one."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self._lead = threading.Lock()
        self._held = threading.local()
        self._brief = False

    def __enter__(self) -> bool:  # type: ignore[override]
        self.acquire()
        self._held.leads = self._lead.acquire(timeout=10 * _BRIEF_SECONDS if self._brief else 0)
        self._held.since = time.thread_time()
        return True

    def __exit__(self, *_: object) -> None:
        self._brief = time.thread_time() - self._held.since < _BRIEF_SECONDS
        if self._held.leads:
            self._lead.release()
        self.release()
