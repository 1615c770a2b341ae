"""Ends the job, with a reason, when a rank raises, dies, leaves early or stalls.

Most engines cannot be interrupted, so a thread watches the clock and the other ranks.
Rank 0 hears from every rank, decides which is at fault and tells the others.
"""

from __future__ import annotations

import os
import selectors
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from polyaccel.errors import DistributedError, DistributedTimeoutError, PolyaccelError
from polyaccel.job.batch_check import Batch, Matcher
from polyaccel.job.calls import Call, current_call
from polyaccel.job.exit_policy import exit_now
from polyaccel.job.rollcall import Message, Peer, name_ranks

POLL_SECONDS = 1.0  # How long rank 0 waits for the ranks to say where they are.
GRACE_SECONDS = 3.0  # How long the script gets to raise, and clean up, by itself.
_TICK_SECONDS = 0.1


class Failure(NamedTuple):
    reason: str
    timed_out: bool
    code: int = 1  # Every rank exits with it, so it does not matter whom the launcher sees first.

    def error(self) -> DistributedError:
        return (DistributedTimeoutError if self.timed_out else DistributedError)(self.reason)


class _Wait(NamedTuple):
    what: str
    deadline: float


class _Inquiry(NamedTuple):
    """Rank 0's search for the ranks that keep `asker` waiting in its `step`th step."""

    asker: int
    what: str
    step: int
    steps: dict[int, int]
    deadline: float


class Watchdog:
    """Watches one rank. Without peers (an adopted group), it only enforces the timeout."""

    def __init__(self, rank: int, size: int, timeout: float, peers: dict[int, Peer]) -> None:
        self.rank, self.size, self.timeout = rank, size, timeout
        self.failure: Failure | None = None
        self._peers = peers
        self._matchers = {peer: Matcher(rank, peer) for peer in peers}
        self._step = 0
        self.call = Call("")  # What that step is part of.
        self._wait: _Wait | None = None
        self._reported: _Wait | None = None
        self._inquiry: _Inquiry | None = None
        self._departures: dict[int, int] = {}  # Rank -> the steps that it took.
        self._earliest: tuple[int, int] | None = None  # The fewest such steps, and whose.
        self._values: dict[int, Any] = {}
        self._answer: list[Any] | None = None
        self._all_left = False
        self._closed = False
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._run, name="polyaccel-watchdog", daemon=True)
        self._thread.start()

    def count(self, what: str) -> None:
        """Count a call that every rank must make, so that one which leaves before it is named."""
        self.call = current_call(what)
        self._step += 1
        if self._earliest:
            with self._changed:
                self._check_departures()
        if self.failure:
            raise self.failure.error()

    @contextmanager
    def step(self, what: str) -> Iterator[None]:
        """Count and time such a call, and explain it if it fails."""
        self.count(what)
        self._wait = _Wait(self.call.name, time.monotonic() + self.timeout)
        try:
            yield
        except PolyaccelError:
            raise
        except Exception as error:
            # An engine's "connection reset" comes just ahead of the news of who died, and why.
            with self._changed:
                self._changed.wait_for(lambda: self.failure, POLL_SECONDS)
            if self.failure:
                raise self.failure.error() from error
            raise
        finally:
            self._wait = None

    def exchange(self, what: str, value: object) -> list[Any]:
        """Every rank's small JSON value, in order of rank."""
        with self.step(what), self._changed:
            self._tell_main("value", value)
            self._await(lambda: self._answer is not None)
            answer, self._answer = self._answer, None
        return answer or []

    def announce(self, batch: Batch) -> None:
        """Have a `Loader`'s batch compared with the other ranks', without waiting for them."""
        with self._changed:
            self._send_batch(batch)
        if self.failure:
            raise self.failure.error()

    def leave(self, together: bool) -> None:
        """Say that this rank takes no further step, and perhaps wait until all have said so."""
        with self._changed:
            self._send_batch(None)
            self._tell_main("leaving", self._step)
            if together and self._peers:
                self._wait = _Wait("the end of the job", time.monotonic() + self.timeout)
                self._await(lambda: self._all_left)
                self._wait = None

    def report(self, reason: str, code: int = 1) -> None:
        """End the job because of this rank, which has shown its own error already."""
        with self._changed:
            gone = set(self._departures) - {self.rank}
            if gone:  # An engine's own error, as in DDP's backward, gives only an address.
                reason = f"After {name_ranks(gone)} had left the job: {reason}"
            self._fail(Failure(reason, False, code), quiet=not gone)

    def close(self) -> None:
        """Stop watching."""
        self._closed = True
        self._thread.join()
        for peer in self._peers.values():
            # Closing with unread data resets the connection, which can discard our last message.
            with suppress(OSError):
                peer.socket.setblocking(False)
                peer.socket.recv(65536)
        self.disconnect()

    def disconnect(self) -> None:
        """Close the sockets. A forked child must, or it would hide its parent's death."""
        for peer in self._peers.values():
            peer.socket.close()

    def _await(self, done: Callable[[], bool]) -> None:
        self._changed.wait_for(lambda: done() or self.failure)
        if self.failure:
            raise self.failure.error()

    def _tell_main(self, *message: Any) -> None:
        if self.rank == 0:
            self._hear(0, list(message))
        elif self._peers:
            self._peers[0].send(*message)

    def _tell_all(self, *message: Any) -> None:
        for peer in self._peers.values():
            peer.send(*message)
        self._hear(self.rank, list(message))

    def _send_batch(self, batch: Batch | None) -> None:
        # Both sides compare, since either may have exited by the time the other gets here.
        for rank, peer in self._peers.items():
            peer.send("batch", batch)
            self._match(rank, self.rank, batch)

    def _match(self, peer: int, rank: int, batch: Batch | None) -> None:
        if reason := self._matchers[peer].add(rank, batch):
            self._fail(Failure(reason, False))

    def _fail(self, failure: Failure, quiet: bool = False) -> None:
        if self.failure:
            return
        self.failure = failure
        for peer in self._peers.values():
            peer.send("failed", *failure)
        if not quiet:
            # Not through sys.stderr, whose lock a stuck thread may hold.
            with suppress(OSError):
                os.write(2, f"polyaccel: rank {self.rank} stops. {failure.reason}\n".encode())
        self._changed.notify_all()

    def _hear(self, sender: int, message: Message) -> None:
        match message:
            case ["failed", reason, timed_out, code]:
                self._fail(Failure(reason, timed_out, code))
            case ["batch", batch]:
                self._match(sender, sender, batch and Batch(*batch))
            # To rank 0.
            case ["value", value]:
                self._values[sender] = value
                if len(self._values) == self.size:
                    values, self._values = self._values, {}
                    self._tell_all("values", [values[rank] for rank in range(self.size)])
            case ["leaving", steps]:
                self._departures[sender] = steps
                if sender == 0 or self._earliest is None or steps < self._earliest[0]:
                    self._tell_all("left", sender, steps)
                if len(self._departures) == self.size:
                    self._tell_all("all left")
            case ["overdue", what, step] if self._inquiry is None:
                self._inquiry = _Inquiry(sender, what, step, {}, time.monotonic() + POLL_SECONDS)
                self._tell_all("where")
            case ["at", step] if self._inquiry:
                self._inquiry.steps[sender] = step
            # From rank 0.
            case ["values", values]:
                self._answer = values
            case ["left", rank, steps]:
                self._departures[rank] = steps
                self._earliest = min(self._earliest or (steps, rank), (steps, rank))
            case ["all left"]:
                self._all_left = True
            case ["where"]:
                self._tell_main("at", self._step)
        self._changed.notify_all()

    def _check_departures(self) -> None:
        if self._earliest and self._earliest[0] < self._step:
            reason = (
                f"Rank {self._earliest[1]} has exited, or called shutdown(), without calling "
                f"{self.call.name}. Every rank must make the same collective calls."
            )
            self._fail(Failure(reason, False))

    def _check_clock(self) -> None:
        now, wait, inquiry = time.monotonic(), self._wait, self._inquiry
        if inquiry and (now > inquiry.deadline or len(inquiry.steps) == self.size):
            self._time_out(inquiry.asker, inquiry.what, self._blame(inquiry))
        elif wait is None or now < wait.deadline:
            return
        elif not self._peers:
            self._time_out(self.rank, wait.what, "another rank has not reached it")
        elif wait is not self._reported:
            self._reported = wait
            self._tell_main("overdue", wait.what, self._step)
        elif now > wait.deadline + 2 * POLL_SECONDS:
            self._time_out(self.rank, wait.what, "rank 0 does not respond")

    def _blame(self, inquiry: _Inquiry) -> str:
        present = set(range(self.size)) - set(self._departures)
        if silent := present - set(inquiry.steps):
            return f"no response from {name_ranks(silent)}"
        if inquiry.asker in self._departures:
            return (
                f"{name_ranks(present)} did not finish. "
                "Call shutdown() on every rank before long work on one"
            )
        if behind := [rank for rank in present if inquiry.steps[rank] < inquiry.step]:
            return f"{name_ranks(behind)} did not reach it"
        return "every rank reached it, so the engine or the network is stuck"

    def _time_out(self, rank: int, what: str, blame: str) -> None:
        reason = (
            f"Rank {rank} timed out after {self.timeout:g} s, waiting for {what}: {blame}. "
            "If that is only slow, raise POLYACCEL_TIMEOUT."
        )
        self._fail(Failure(reason, True))

    def _run(self) -> None:
        with selectors.DefaultSelector() as selector:
            for rank, peer in self._peers.items():
                selector.register(peer.socket, selectors.EVENT_READ, rank)
            while not self.failure:
                if self._closed:
                    return
                ready = selector.select(_TICK_SECONDS)
                with self._changed:
                    for key, _ in ready:
                        if not self._read(key.data):
                            selector.unregister(key.fileobj)
                    self._check_departures()
                    self._check_clock()
        time.sleep(GRACE_SECONDS)
        # exit_now takes locks that a stuck thread may hold.
        threading.Thread(target=exit_now, args=[self.failure.code], daemon=True).start()
        time.sleep(1)
        os._exit(self.failure.code)

    def _read(self, rank: int) -> bool:
        messages = self._peers[rank].receive()
        for message in messages or ():
            self._hear(rank, message)
        if messages is None and rank not in self._departures:
            self._fail(Failure(f"Rank {rank} died: it was killed, or it crashed.", False))
        return messages is not None
