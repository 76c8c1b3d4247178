"""Calls and their outcomes as bytes. Each is pickled apart, so that one which cannot be read fails alone."""

import io
import linecache
import pickle
import re
import sys
import traceback
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from types import CodeType
from typing import Any

import cloudpickle

from tycoon.futures.errors import RemoteError, RemoteTraceback

Parts = tuple[bytes, ...]
"""Pickled tuples, which together are a function, its arguments and its keywords."""
Outcome = bytes | tuple[bytes | None, str, str]
"""A pickled result; or an exception's pickle, its last line and its traceback."""

_MAIN: dict[str, Any] = {"__name__": "__main__"}
"""In a worker, the globals of all functions from the caller's `__main__`."""
_CALLERS_CLASSES = weakref.WeakSet[type]()
"""In a worker, the copies of classes that the caller's `__main__` has by name."""
_FRAME_WITHOUT_SOURCE = re.compile(r'^  File "(.+)", line (\d+), in .+\n(?!    )', re.MULTILINE)


def _main_globals() -> dict[str, Any]:
    return _MAIN


class _MainGlobals(dict[str, Any]):
    def __reduce__(self) -> tuple[Any, ...]:
        return _main_globals, ()


def _main_class(name: str) -> Any:
    return getattr(sys.modules["__main__"], name, None)


def _make_class(make: Callable[..., type], args: tuple[object, ...]) -> type:
    _CALLERS_CLASSES.add(made := make(*args))
    return made


def _make_code(make: Callable[..., CodeType], args: tuple[object, ...], filename: str) -> CodeType:
    return make(*args).replace(co_filename=filename)


class _CallPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: object) -> Any:
        if isinstance(value, CodeType):  # cloudpickle drops the file's name, which a traceback needs.
            return _make_code, (*self.dispatch_table[CodeType](value), value.co_filename)
        how = super().reducer_override(value)
        if isinstance(value, type) and how is not NotImplemented and _main_class(value.__name__) is value:
            return _make_class, how[:2], *how[2:]
        return how


class _OutcomePickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: object) -> Any:
        # Sent back whole, a class would overwrite the caller's methods and attributes with the worker's.
        if isinstance(value, type) and value in _CALLERS_CLASSES:
            return _main_class, (value.__name__,)
        return super().reducer_override(value)


def pack(*values: object) -> bytes:
    pickler = _CallPickler(file := io.BytesIO())
    # Or each function would get globals of its own, and none would see what the initializer has set.
    pickler.globals_ref[id(vars(sys.modules["__main__"]))] = _MainGlobals()
    try:
        pickler.dump(values)
    except Exception as error:
        raise pickle.PicklingError(f"The function or an argument cannot be pickled: {error}") from error
    return file.getvalue()


class Runner:
    """Runs calls in a worker."""

    def __init__(self) -> None:
        self._own_globals: list[str] = []

    def initialize(self, parts: Parts) -> Outcome:
        """The globals that the initializer uses are the worker's from now on. Calls bring the others."""
        outcome = self.run(parts, keeps_result=False)
        self._own_globals = list(_MAIN)
        return outcome

    def run(self, parts: Parts, *, keeps_result: bool = True) -> Outcome:
        try:
            function, args, kwargs = self._unpack(parts)
            result = function(*args, **kwargs)
            return _pack_result(result if keeps_result else None)
        except BaseException as error:
            return _pack_error(error)

    def _unpack(self, parts: Parts) -> list[Any]:
        own = {name: _MAIN[name] for name in self._own_globals if name in _MAIN}
        try:
            return [value for part in parts for value in pickle.loads(part)]
        except Exception as error:
            raise pickle.UnpicklingError(f"The worker cannot unpickle the call: {error!r}") from error
        finally:
            _MAIN.update(own)


def _pack_result(result: object) -> bytes:
    try:
        _OutcomePickler(file := io.BytesIO()).dump(result)
    except Exception as error:
        raise pickle.PicklingError(f"The function's result cannot be pickled: {error}") from error
    return file.getvalue()


def _pack_error(error: BaseException) -> Outcome:
    below_runner = error.__traceback__ and error.__traceback__.tb_next
    text = "".join(traceback.format_exception(type(error), error, below_runner))
    try:
        data = _pack_result(error)
    except Exception:
        data = None
    return data, "".join(traceback.format_exception_only(error)).strip(), text


def unpack_error(outcome: tuple[bytes | None, str, str], worker: str) -> BaseException:
    data, summary, text = outcome
    try:
        error: object = pickle.loads(data or b"")
    except Exception:
        error = None
    if not isinstance(error, BaseException):
        error = RemoteError(f"The function raised an exception that does not survive pickling: {summary}")
    text = _FRAME_WITHOUT_SOURCE.sub(_with_source, text)
    error.__cause__ = RemoteTraceback(f"in {worker}\n{text.rstrip()}")
    return error


def _with_source(frame: re.Match[str]) -> str:
    """Only the caller has a notebook's cells, and a script that is not on the hosts."""
    line = linecache.getline(frame[1], int(frame[2])).strip()
    return frame[0] + f"    {line}\n" * bool(line)


def settle(future: Future[Any], outcome: Outcome, worker: str) -> None:
    if not isinstance(outcome, bytes):
        future.set_exception(unpack_error(outcome, worker))
        return
    try:
        result = pickle.loads(outcome)
    except BaseException as cause:
        error = pickle.UnpicklingError(f"The function's result cannot be unpickled here: {cause!r}")
        error.__cause__ = cause
        future.set_exception(error)
    else:
        future.set_result(result)
