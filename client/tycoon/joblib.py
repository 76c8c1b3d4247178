"""Importing this gives joblib the back end "tycoon": `joblib.parallel_config("tycoon", urgency="low")`."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from joblib import register_parallel_backend
from joblib.parallel import AutoBatchingMixin, ParallelBackendBase

from tycoon.client import Client
from tycoon.futures.executor import Executor, default_size

_IDLE_S = 10
"""joblib does not say when a back end's block ends, so its workers wait only briefly for another loop."""


class TycoonBackend(AutoBatchingMixin, ParallelBackendBase):  # type: ignore[misc]
    """`options` are those of `tycoon.Executor`. Loops with the same `n_jobs` share their workers."""

    default_n_jobs = -1
    supports_retrieve_callback = True

    def __init__(self, nesting_level: int | None = None, **options: Any) -> None:
        super().__init__(nesting_level=nesting_level)
        if "max_workers" in options:
            raise TypeError("joblib sets the number of workers: give n_jobs instead of max_workers")
        self.executor: Executor | None = None
        """That of the latest loop. Its `job` can be rebid."""
        self._options: Any = {"name": "joblib", "idle_timeout": _IDLE_S, **options}
        self._size = self._room = self._loops = 0
        self._lock = threading.Lock()

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise ValueError("n_jobs == 0 in Parallel has no meaning")
        if n_jobs and n_jobs > 0:
            return n_jobs
        if not self._room:
            if market := self._options.get("client"):
                self._room = default_size(market, self._options)
            else:
                with Client() as market:
                    self._room = default_size(market, self._options)
        return max(2, self._room + 1 + (n_jobs or -1))  # With 1, joblib would run the loop in this process.

    def configure(self, n_jobs: int | None = 1, parallel: object = None, **_: object) -> int:
        self.parallel, size = parallel, self.effective_n_jobs(n_jobs)
        with self._lock:
            # A loop that is under way, as when it feeds this one, keeps the workers that it has.
            if size > 1 and not self._loops:
                if self.executor and (size != self._size or self.executor.is_shut_down):
                    self.executor.shutdown(wait=False)
                    self.executor = None
                self._size = size
        return size

    def start_call(self) -> None:
        with self._lock:
            self._loops += 1

    def stop_call(self) -> None:
        with self._lock:
            self._loops -= 1

    def submit(
        self, func: Callable[[], object], callback: Callable[[Future[Any]], object] | None = None
    ) -> Future[Any]:
        try:
            with self._lock:
                self.executor = self.executor or Executor(max(self._size, 2), **self._options)
                future = self.executor.submit(func)
        except Exception as error:
            # joblib also submits from callbacks, where raising would leave it waiting.
            future = Future()
            future.set_exception(error)
        if callback:
            future.add_done_callback(callback)
        return future

    def retrieve_result_callback(self, out: Future[Any]) -> Any:
        return out.result()

    def terminate(self) -> None:
        self.reset_batch_stats()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        """Stops the workers, unless another loop is using them."""
        with self._lock:
            doomed = self.executor if self._loops <= 1 else None
        if doomed:
            doomed.terminate_workers()
            self.executor = None


register_parallel_backend("tycoon", TycoonBackend)
