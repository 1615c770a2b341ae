"""Ends the job, with a reason, when a rank raises, dies, leaves early or stalls.

Most engines cannot be interrupted, so a thread watches the clock and the other ranks.
Rank 0 hears from every rank, decides which is at fault and tells the others.
"""

from __future__ import annotations

import selectors
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from polyaccel.errors import DistributedError, DistributedTimeoutError, PolyaccelError
from polyaccel.job import exit_policy
from polyaccel.job.batch_check import Batch, Matcher
from polyaccel.job.calls import Call, current_call
from polyaccel.job.clock import Clock
from polyaccel.job.monitor import peers as connections
from polyaccel.job.monitor.inquiry import POLL_SECONDS, Inquiry, Question
from polyaccel.job.monitor.peers import Message, Peer, name_ranks, say, say_waiting, send_to

GRACE_SECONDS = 3.0  # How long the script gets to raise, and clean up, by itself.
_TICK_SECONDS = 0.1
_FINISH_SECONDS = 0.5  # Ranks that end a script together are at most this far apart.


class Failure(NamedTuple):
    reason: str
    timed_out: bool
    left_early: int | None = None  # The rank that caused it by leaving.
    code: int = 1  # What every rank exits with.

    def error(self) -> DistributedError:
        return (DistributedTimeoutError if self.timed_out else DistributedError)(self.reason)


@dataclass(slots=True)
class _Wait:
    """A wait for the other ranks. The watchdog's thread fills in the times."""

    call: Call
    since: float | None = None
    asked_at: float | None = None  # When rank 0 was asked who is missing, until it answers.
    was_noticed: bool = False
    is_overdue: bool = False


class Watchdog:
    """Watches one rank. Without peers, it only enforces the timeout.

    As a guest it does not end the process: the failure is raised where the engine allows.
    """

    def __init__(
        self, rank: int, size: int, timeout: float, peers: dict[int, Peer], is_guest: bool = False
    ) -> None:
        self.rank, self.size, self.timeout, self.is_guest = rank, size, timeout, is_guest
        self.failure: Failure | None = None
        self.is_exiting = False  # Set once Python's exit has begun.
        self.call = Call("")  # What the latest step is part of.
        self._peers = peers
        self._matchers = {peer: Matcher(rank, peer) for peer in peers}
        self._step = 0
        self._clock = Clock()
        self._wait: _Wait | None = None
        self._inquiry: Inquiry | None = None
        self._departures: dict[int, int] = {}  # Rank -> the steps that it took.
        self._earliest: tuple[int, int] | None = None  # The fewest such steps, and whose.
        self._last_words: tuple[Failure, float] | None = None  # Another rank's, and when.
        self._values: dict[int, Any] = {}
        self._combine: Callable[[list[Any]], Any] = list
        self._answer: list[Any] = []
        self._device_owners: dict[str, int] = {}
        self._has_said_shared = False
        self._finished: set[int] = set()
        self._all_finished = self._all_left = False
        self._closed = False
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._run, name="polyaccel-watchdog", daemon=True)
        self._thread.start()

    def check(self) -> None:
        """Raise if the job has failed."""
        if self.failure:
            raise self.failure.error()

    def count(self, what: str) -> None:
        """Count a call that every rank must make, so that one which leaves before it is named."""
        self.call = current_call(what)
        self._step += 1
        if self._earliest:
            with self._changed:
                self._check_departures()
        self.check()

    @contextmanager
    def step(self, what: str) -> Iterator[None]:
        """Count and time such a call, and explain it if it fails."""
        self.count(what)
        self._wait = _Wait(self.call)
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

    def exchange(self, what: str, value: object, combine: Callable[[list[Any]], Any] = list) -> Any:
        """What `combine`, on rank 0, makes of every rank's small JSON value, in order of rank."""
        with self.step(what), self._changed:
            self._combine = combine
            self._tell_main("value", value)
            self._await(lambda: bool(self._answer))
            return self._answer.pop()

    def announce(self, batch: Batch) -> None:
        """Have a `Loader`'s batch compared with the other ranks', without waiting for them."""
        with self._changed:
            self._send_batch(batch)
        self.check()

    def claim(self, device: str, name: str) -> None:
        """Have rank 0 warn if another rank claims this device too. It does not wait."""
        with self._changed:
            self._tell_main("device", device, name)

    def all_finish_soon(self) -> bool:
        """Say that this rank's script has ended, and wait a moment for the others' to end."""
        with self._changed:
            self._tell_main("finished")
            return self._changed.wait_for(lambda: self._all_finished, _FINISH_SECONDS)

    def leave(self, together: bool) -> None:
        """Say that this rank takes no further step, and perhaps wait until all have said so."""
        with self._changed:
            self._send_batch(None)
            self._tell_main("leaving", self._step)
            if together and self._peers:
                self._wait = _Wait(Call("the end of the job"))
                self._await(lambda: self._all_left)
                self._wait = None

    def report(self, error: BaseException, verb: str = "raised") -> None:
        """End the job because of this rank's error, which it shows by itself.

        The others stop once this rank is gone, or has had its time to go. If they went first, a
        launcher would kill this one before it had flushed its files.
        """
        reason = f"Rank {self.rank} {verb} {type(error).__name__}: {error}"[:1000]
        code = 1
        if isinstance(error, SystemExit) and isinstance(error.code, int):
            reason, code = f"Rank {self.rank} exited with code {error.code}.", error.code
        with self._changed:
            if self.failure:
                return
            if self._last_words:  # This error only follows from that rank's.
                self._fail(Failure(reason, False))
                return
            if gone := set(self._departures) - {self.rank}:
                # An engine's own error, as in DDP's backward, gives only an address.
                reason = f"After {name_ranks(gone)} had left the job: {reason}"
                say(f"rank {self.rank} stops. {reason}")
            self.failure = Failure(reason, False, code=code)
            send_to(self._peers.values(), "failing", reason, code)
            self._changed.notify_all()

    def close(self) -> None:
        """Stop watching."""
        self._closed = True
        self._thread.join()
        for peer in self._peers.values():
            # Closing with unread data resets the connection, which can discard our last message.
            with suppress(OSError):
                peer.socket.setblocking(False)
                peer.socket.recv(65536)
            peer.socket.close()

    def _await(self, done: Callable[[], bool]) -> None:
        self._changed.wait_for(lambda: done() or self.failure)
        self.check()

    def _tell_main(self, *message: Any) -> None:
        if self.rank == 0:
            self._hear(0, list(message))
        elif self._peers:
            self._peers[0].send(*message)

    def _tell_all(self, *message: Any) -> None:
        send_to(self._peers.values(), *message)
        self._hear(self.rank, list(message))

    def _send_batch(self, batch: Batch | None) -> None:
        # Both sides compare, since either may have exited by the time the other gets here.
        send_to(self._peers.values(), "batch", batch)
        for peer in self._peers:
            self._match(peer, self.rank, batch)

    def _match(self, peer: int, rank: int, batch: Batch | None) -> None:
        if reason := self._matchers[peer].add(rank, batch):
            self._fail(Failure(reason, False))

    def _fail(self, failure: Failure) -> None:
        if self.failure:
            return
        self.failure = self._last_words[0] if self._last_words else failure
        send_to(self._peers.values(), "failed", *self.failure)
        if not self._last_words:
            say(f"rank {self.rank} {'gives up' if self.is_guest else 'stops'}. {failure.reason}")
        self._changed.notify_all()

    def _hear(self, sender: int, message: Message) -> None:
        match message:
            case ["failed", *fields]:
                self._fail(Failure(*fields))
            case ["failing", reason, code] if self._last_words is None:
                self._last_words = (Failure(reason, False, code=code), self._clock.seconds)
                say(f"rank {self.rank} stops. {reason}")  # An engine may abort once it is gone.
            case ["batch", batch]:
                self._match(sender, sender, batch and Batch(*batch))
            # To rank 0.
            case ["value", value]:
                self._values[sender] = value
                if len(self._values) == self.size:
                    values, self._values = self._values, {}
                    self._tell_all("result", self._combine([values[r] for r in range(self.size)]))
            case ["device", device, name]:
                owner = self._device_owners.setdefault(device, sender)
                if owner != sender and not self._has_said_shared:
                    self._has_said_shared = True
                    say(
                        f"{name_ranks([owner, sender])} have selected the same device, {name}. "
                        "Leave out the index, and each rank takes its own."
                    )
            case ["finished"]:
                self._finished.add(sender)
                if len(self._finished) == self.size:
                    self._tell_all("all finished")
            case ["leaving", steps]:
                self._departures[sender] = steps
                if sender == 0 or self._earliest is None or steps < self._earliest[0]:
                    self._tell_all("left", sender, steps)
                if len(self._departures) == self.size:
                    self._tell_all("all left")
            case ["who is missing", step, call, is_overdue]:
                if self._inquiry is None:
                    self._inquiry = Inquiry(self.size, self._clock.seconds)
                    self._tell_all("where")
                self._inquiry.questions.append(Question(sender, step, Call(*call), is_overdue))
            case ["at", step] if self._inquiry:
                self._inquiry.steps[sender] = step
            # From rank 0.
            case ["result", result]:
                self._answer.append(result)
            case ["left", rank, steps]:
                self._departures[rank] = steps
                self._earliest = min(self._earliest or (steps, rank), (steps, rank))
            case ["all finished"]:
                self._all_finished = True
            case ["all left"]:
                self._all_left = True
            case ["where"]:
                self._tell_main("at", self._step)
            case ["missing", step, blame] if step == self._step:
                if (wait := self._wait) and wait.asked_at is not None and not wait.is_overdue:
                    self._conclude(wait, blame)
        self._changed.notify_all()

    def _check_departures(self) -> None:
        if self._earliest and self._earliest[0] < self._step:
            reason = (
                f"Rank {self._earliest[1]} has exited, or called shutdown(), without calling "
                f"{self.call.name}. Every rank must make the same collective calls. "
                f"{self.call.advice}"
            )
            self._fail(Failure(reason.rstrip(), False, self._earliest[1]))

    def _check_wait(self, now: float) -> None:
        """Ask rank 0 who is missing, once a wait has lasted a minute and again at the timeout."""
        if (wait := self._wait) is None:
            return
        if wait.since is None:
            wait.since = now
        if not wait.is_overdue and now - wait.since >= self.timeout:
            wait.is_overdue = True
        elif not wait.was_noticed and now - wait.since >= connections.NOTICE_SECONDS:
            wait.was_noticed = True
        else:
            if wait.asked_at is not None and now > wait.asked_at + 2 * POLL_SECONDS:
                self._conclude(wait, "rank 0 does not respond")
            return
        if self._peers:
            wait.asked_at = now
            self._tell_main("who is missing", self._step, wait.call, wait.is_overdue)
        else:
            self._conclude(wait, "another rank has not reached it")

    def _check_inquiry(self, now: float) -> None:
        if (inquiry := self._inquiry) is None or not inquiry.is_over(now):
            return
        self._inquiry = None
        for question, blame in inquiry.answers(self._departures):
            if question.is_overdue:
                self._time_out(question.rank, question.call, blame)
            elif question.rank:
                self._peers[question.rank].send("missing", question.step, blame)
            else:
                self._hear(0, ["missing", question.step, blame])

    def _check_failing_ranks(self, now: float) -> None:
        if self._last_words and now > self._last_words[1] + GRACE_SECONDS:
            self._fail(self._last_words[0])
        # Before its exit handlers Python waits for the script's threads, which may never end.
        if self._peers and (error := exit_policy.uncaught_error()):
            self.report(error)

    def _conclude(self, wait: _Wait, blame: str) -> None:
        wait.asked_at = None
        if wait.is_overdue:
            self._time_out(self.rank, wait.call, blame)
        else:
            say_waiting(self.rank, wait.call.name, f"{blame}. {wait.call.advice}".rstrip(". "))

    def _time_out(self, rank: int, call: Call, blame: str) -> None:
        reason = (
            f"Rank {rank} timed out after {self.timeout:g} s, waiting for {call.name}: {blame}. "
            f"{call.advice and call.advice + ' '}If that is only slow, raise POLYACCEL_TIMEOUT."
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
                    now = self._clock.read()
                    for key, _ in ready:
                        if not self._read(key.data):
                            selector.unregister(key.fileobj)
                    self._check_departures()
                    self._check_inquiry(now)
                    self._check_wait(now)
                    self._check_failing_ranks(now)
        if not self.is_guest:
            self._end_process(self.failure.code)

    def _end_process(self, code: int) -> None:
        """Give the script time to raise and Python time to exit, and then use force."""
        time.sleep(GRACE_SECONDS)
        if (
            self.is_exiting
            or exit_policy.uncaught_error()
            or not threading.main_thread().is_alive()
        ):
            time.sleep(exit_policy.EXIT_SECONDS - GRACE_SECONDS)
        exit_policy.exit_by_force(code)

    def _read(self, rank: int) -> bool:
        messages = self._peers[rank].receive()
        for message in messages or ():
            self._hear(rank, message)
        if messages is None and rank not in self._departures:
            self._fail(Failure(f"Rank {rank} died: it was killed, or it crashed.", False))
        return messages is not None
