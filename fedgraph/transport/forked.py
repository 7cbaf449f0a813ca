"""A forked copy of this process, which answers the server's calls for some simulated clients.

Two socket pairs join it to its parent. The first carries calls, which are answered in order, and the child's log. The
second carries requests for a report, which are answered even while a call is under way. The child ends when that one
closes, so it does not outlive its parent. Brief calls that come together run in `Lockstep`.
"""

import gc
import json
import logging
import os
import select
import signal
import socket
import struct
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import NoReturn, Protocol
from weakref import WeakSet

from fedgraph.transport import limits
from fedgraph.transport.channel import CallError, Fault, failed, oversized
from fedgraph.workers import DaemonThreadPool, Lockstep, own_clock

_HEADER = struct.Struct("<iQ")  # a tag, and the payload's length
# A call's tag is its recipient's number. That of an answer is one of these, or a `Fault`.
_REPLY = 0
_LOG = -1
_SHARED = -2  # in place of a call: the bytes that go into each of the next calls, at the `_PLACE` with which it opens
_PLACE = struct.Struct("<Q")
_LARGE_BYTES = 1 << 12
_BUFFER_BYTES = 1 << 22  # so that several models can wait in a socket. The system may grant less.
_EXIT_SECONDS = 2
# Calls run in lockstep if their recipients' last took less than this. Longer ones would gain nothing, and need memory.
_BRIEF_SECONDS = 0.05
_GROUP = 16
_NEXT_CALL_SECONDS = 0.002  # how long a group waits for each further call

_parents_ends: WeakSet[socket.socket] = WeakSet()  # a later child must not hold them open


class ForkedService(Protocol):
    """What a forked process does. Its methods run only there.

    Attributes:
        interleaves: Whether the calls to different recipients may run in `Lockstep`.
    """

    interleaves: bool

    def start(self) -> None:
        """Make ready for calls, or raise if that cannot be done."""

    def answer(self, recipient: int, payload: bytes) -> bytes:
        """Return the reply of the party with the number `recipient` to `payload`, or raise `CallError`."""

    def report(self) -> Sequence[bytes]:
        """Return what the parent is to learn besides the replies. It is called on a second thread."""

    def stop(self) -> None:
        """Have the call under way end soon. It is called on that second thread."""


def _send(end: socket.socket, tag: int, payload: bytes = b"") -> None:
    header = _HEADER.pack(tag, len(payload))
    sent = end.sendmsg([header, payload])
    if sent < len(header) + len(payload):
        end.sendall(memoryview(header + payload)[sent:])


def _read(end: socket.socket, size: int) -> bytes:
    parts = []
    while size:
        if not (part := end.recv(size, socket.MSG_WAITALL)):
            raise ConnectionResetError
        parts.append(part)
        size -= len(part)
    return b"".join(parts)


def _receive(end: socket.socket) -> tuple[int, bytes]:
    tag, size = _HEADER.unpack(_read(end, _HEADER.size))
    return tag, _read(end, size)


class ForkedProcess:
    """The parent's handle on a child that runs a `ForkedService`. Making one forks this process.

    Args:
        service: What the child does, with its copy of everything that the service refers to.
        on_log: Is given each record that the child logs.

    Attributes:
        started: Fails with `CallError` if the service could not start.
    """

    def __init__(self, service: ForkedService, on_log: Callable[[logging.LogRecord], None]) -> None:
        self._calls, calls = socket.socketpair()
        self._reports, reports = socket.socketpair()
        _parents_ends.update((self._calls, self._reports))
        for end in (self._calls, calls):
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
        _flush_output()
        with calls, reports, warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # about other threads, which are idle
            if not (pid := os.fork()):
                _run_child(service, calls, reports)
        self._pid = pid
        self._on_log = on_log
        self._lock = threading.Lock()
        self._ended = False
        self.started: Future[bytes] = Future()
        self._waiting = deque([self.started])
        self._shared: list[bytes] = []
        self._sender = DaemonThreadPool(1, f"to process {pid}")
        self._reader = threading.Thread(target=self._read_answers, name=f"from process {pid}", daemon=True)
        self._reader.start()

    def call(self, recipient: int, parts: list[bytes]) -> Future[bytes]:
        """Queue the payload made of `parts` for the party with the number `recipient`. Return a future of the reply."""
        if (size := sum(map(len, parts))) > limits.MESSAGE_BYTES:
            return failed(Fault.REFUSED, str(oversized(size, "the call")))
        future: Future[bytes] = Future()
        future.set_running_or_notify_cancel()
        with self._lock:
            self._waiting.append(future)
            self._sender.submit(self._send_call, recipient, parts)
        if self._ended:
            self._fail_waiting()
        return future

    def ask_for_report(self) -> None:
        """Have the child make a report, which `report` then reads."""
        with suppress(OSError):
            _send(self._reports, _REPLY)

    def report(self, seconds: float) -> list[bytes]:
        """Return the parts of that report. There are none if the child has died, or is silent for `seconds`."""
        try:
            self._reports.settimeout(seconds)
            count, _ = _receive(self._reports)
            return [_receive(self._reports)[1] for _ in range(count)]
        except BaseException as error:
            self.stop()  # the rest of a report must not be read as the next
            if not isinstance(error, OSError):
                raise
            return []

    def stop(self) -> None:
        """Tell the child to end."""
        with suppress(OSError):
            self._reports.shutdown(socket.SHUT_RDWR)
        self._reports.close()

    def close(self) -> None:
        """End the child, by force if it does not end by itself."""
        self.stop()
        self._reader.join(_EXIT_SECONDS + 1)
        with suppress(ProcessLookupError, ChildProcessError):  # the program may reap its children itself
            os.kill(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, 0)
        self._sender.close()
        self._calls.close()

    def _send_call(self, recipient: int, parts: list[bytes]) -> None:
        """The span of the large parts is mostly the round's model, so it is sent only if the last call had another."""
        large = [i for i, part in enumerate(parts) if len(part) >= _LARGE_BYTES]
        start, stop = (large[0], large[-1] + 1) if large else (0, 0)
        if parts[start:stop] != self._shared:
            self._shared = parts[start:stop]
            _send(self._calls, _SHARED, b"".join(self._shared))
        before = b"".join(parts[:start])
        _send(self._calls, recipient, b"".join([_PLACE.pack(len(before)), before, *parts[stop:]]))

    def _read_answers(self) -> None:
        try:
            with suppress(OSError):
                while True:
                    self._take(*_receive(self._calls))
        finally:
            self._ended = True
            self._fail_waiting()

    def _take(self, tag: int, payload: bytes) -> None:
        if tag == _LOG:
            self._on_log(logging.makeLogRecord(json.loads(payload)))
        elif tag == _REPLY:
            self._waiting.popleft().set_result(payload)
        else:
            self._waiting.popleft().set_exception(CallError(Fault(tag), payload.decode()))

    def _fail_waiting(self) -> None:
        with self._lock:
            while self._waiting:
                error = CallError(Fault.FAILED, "its process has ended, perhaps for lack of memory")
                self._waiting.popleft().set_exception(error)


class _Answers(logging.Handler):
    """The child's end of the calls' socket, for replies and for its log. Safe for many threads."""

    def __init__(self, calls: socket.socket) -> None:
        super().__init__()
        self._calls = calls
        self._sending = threading.Lock()

    def send(self, tag: int, payload: bytes) -> None:
        with self._sending:
            _send(self._calls, tag, payload)

    def emit(self, record: logging.LogRecord) -> None:
        fields = {name: getattr(record, name) for name in ("name", "levelno", "levelname", "pathname", "lineno")}
        with suppress(OSError):
            self.send(_LOG, json.dumps(fields | {"msg": self.format(record)}).encode())


def _run_child(service: ForkedService, calls: socket.socket, reports: socket.socket) -> NoReturn:
    try:
        # Ctrl-C reaches all processes of a terminal. The parent takes it, and needs a last report.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        gc.freeze()  # a collection would write to every inherited object, and so copy its page
        for end in _parents_ends:
            end.close()
        answers = _Answers(calls)
        for logger in logging.root.manager.loggerDict.values():
            if isinstance(logger, logging.Logger):
                logger.handlers = []
                logger.propagate = True
        logging.root.handlers = [answers]
        # On a new thread, since the one that forked would wait for OpenMP's threads, which were not copied.
        worker = threading.Thread(target=_answer_calls, args=(service, calls, answers), daemon=True)
        worker.start()
        with suppress(OSError):
            while _receive(reports):
                parts = service.report()
                _send(reports, len(parts))
                for part in parts:
                    _send(reports, _REPLY, part)
        service.stop()
        calls.shutdown(socket.SHUT_RD)
        worker.join(_EXIT_SECONDS)
        _flush_output()
    finally:
        os._exit(0)  # none of the parent's clean-up may run here


def _calls_from(calls: socket.socket) -> Iterator[tuple[int, bytes]]:
    """The recipient and the whole payload of each call that `ForkedProcess._send_call` sends."""
    shared = b""
    while True:
        tag, payload = _receive(calls)
        if tag == _SHARED:
            shared = payload
        else:
            place = _PLACE.size + _PLACE.unpack_from(payload)[0]
            yield tag, b"".join([payload[_PLACE.size : place], shared, payload[place:]])


def _groups_from(calls: socket.socket, brief: set[int]) -> Iterator[dict[int, bytes]]:
    """Runs of calls that come together for distinct recipients in `brief`, by recipient. Any other call is alone."""
    waiting = select.poll()
    waiting.register(calls, select.POLLIN)
    group: dict[int, bytes] = {}
    for recipient, payload in _calls_from(calls):
        if group and (recipient in group or recipient not in brief):
            yield group
            group = {}
        group[recipient] = payload
        has_room = recipient in brief and len(group) < min(_GROUP, len(brief))
        if not (has_room and waiting.poll(1000 * _NEXT_CALL_SECONDS)):
            yield group
            group = {}


class _Answering:
    """Answers a service's calls in their order.

    Attributes:
        brief: The recipients whose next calls may run in lockstep.
    """

    def __init__(self, service: ForkedService, answers: _Answers) -> None:
        self._service = service
        self._answers = answers
        self._lockstep = Lockstep(_GROUP)
        self._unsent: deque[int] = deque()
        self._outcomes: dict[int, tuple[int, bytes]] = {}
        self.brief: set[int] = set()

    def answer(self, group: dict[int, bytes]) -> None:
        self._unsent.extend(group)
        jobs = [partial(self._answer_one, *call) for call in group.items()]
        if len(jobs) == 1:
            jobs[0]()
        else:
            self._lockstep.run(jobs)

    def _answer_one(self, recipient: int, payload: bytes) -> None:
        began = own_clock()
        try:
            self._outcomes[recipient] = (_REPLY, self._service.answer(recipient, payload))
        except CallError as error:
            self._outcomes[recipient] = (error.fault, str(error).encode())
        if self._service.interleaves and own_clock() - began < _BRIEF_SECONDS:
            self.brief.add(recipient)
        else:
            self.brief.discard(recipient)
        while self._unsent and self._unsent[0] in self._outcomes:
            self._answers.send(*self._outcomes.pop(self._unsent.popleft()))


def _answer_calls(service: ForkedService, calls: socket.socket, answers: _Answers) -> None:
    try:
        service.start()
        answers.send(_REPLY, b"")
        answering = _Answering(service, answers)
        for group in _groups_from(calls, answering.brief):
            answering.answer(group)
    except OSError:
        pass
    except BaseException as error:
        answers.send(Fault.FAILED, f"its process raised {error!r:.500}".encode())
        calls.shutdown(socket.SHUT_RDWR)


def _flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):
            stream.flush()
