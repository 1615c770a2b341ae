"""Collectives on MPI, through mpi4py."""

from __future__ import annotations

import atexit
import ctypes
import os
import re
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from polyaccel.plugin import Array, DeviceSpec, errors
from polyaccel.plugin.collectives import Collectives, Rendezvous, RunningGroup, ShareAddress

_ADDRESS_BYTES = 512
_SET_UP_MPI = ("mpi", "slurm", "polyaccel")
# Where UCX and libfabric listen. Otherwise they do on every network interface.
_INTERFACE_VARIABLES = ("UCX_NET_DEVICES", "FI_TCP_IFACE", "FI_SOCKETS_IFACE")
_POLLED_BYTES = 4096
_SPIN_SECONDS = 0.001


def _start_mpi(rank: int, size: int) -> Any:
    """The `mpi4py.MPI` module, started, and checked against what the launcher said."""
    try:
        import mpi4py

        if "mpi4py.MPI" not in sys.modules:
            mpi4py.rc(initialize=False, finalize=False)
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise errors.FrameworkUnavailableError(
            f"These ranks need mpi4py and an MPI library, which fail to load ({error}). Install "
            "them with: pip install 'polyaccel[mpi]' mpich. Frameworks other than NumPy can do "
            "without, if MASTER_ADDR names the host of rank 0."
        ) from error
    library = " ".join(MPI.Get_library_version().strip("\0").splitlines()[0].split())
    advice = (
        f"its library ({library}) does not belong to this launcher. Use that library's own "
        "mpiexec, give srun --mpi=pmi2 or --mpi=pmix, or set MPI4PY_LIBMPI to another library."
    )
    if not MPI.Is_initialized():
        # MPICH would abort, with no word on the cure, unless told to speak PMIx.
        foreign = "OMPI_COMM_WORLD_RANK" in os.environ and "MPIR_CVAR_PMI_VERSION" not in os.environ
        if foreign and library.startswith("MPICH"):
            raise errors.DistributedError(f"mpi4py cannot start under Open MPI: {advice}")
        _initialize(MPI)
    if (MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size) != (rank, size):
        raise errors.DistributedError(
            f"The launcher started {size} ranks, but MPI sees {MPI.COMM_WORLD.size}: {advice}"
        )
    return MPI


def _initialize(mpi: Any) -> None:
    # It waits for every rank. mpi4py's own call holds the GIL, so no timeout could end it.
    try:
        initialize = ctypes.CDLL(mpi.__file__).MPI_Init_thread
    except (OSError, AttributeError):  # Windows does not search a library's dependencies.
        mpi.Init_thread()
        return
    if code := initialize(None, None, mpi.THREAD_MULTIPLE, ctypes.byref(ctypes.c_int())):
        raise errors.DistributedError(f"MPI_Init_thread failed with code {code}.")
    mpi.COMM_WORLD.Set_errhandler(mpi.ERRORS_RETURN)


def _unlink_shared_memory() -> None:
    """Remove the names of MPICH's segments, as it does itself only when a job ends well.

    Every rank has mapped them by now, and the memory goes when the last has ended.
    """
    with suppress(OSError):
        for name in re.findall(r"/dev/shm/mpich_\S+$", Path("/proc/self/maps").read_text(), re.M):
            Path(name).unlink(missing_ok=True)


class MpiCollectives(Collectives):
    summable = frozenset(map(np.dtype, (np.float32, np.float64, np.int64)))
    needs_all_addresses = False

    _mpi: Any = None
    _world: Any = None
    _started_here = False
    _finalizes = False  # It waits for every rank, so a job that has failed must not.

    def check_launcher(self, launcher: str) -> None:
        # A plugin's launcher may set it up too. Under torchrun, these would be an outer one's.
        has_pmi = launcher != "torchrun" and {"PMI_RANK", "PMIX_RANK"} & set(os.environ)
        if launcher not in _SET_UP_MPI and not has_pmi:
            raise errors.UnsupportedError(
                f"NumPy's ranks talk through MPI, which {launcher} does not set up. "
                "Start them with mpiexec, srun --mpi=pmi2 or polyaccel run."
            )

    def join(self, rendezvous: Rendezvous, row: DeviceSpec | None, index: int) -> None:
        self._start(rendezvous.rank, rendezvous.size, rendezvous.local_size == rendezvous.size)
        self.adopt(row, index, rendezvous.timeout)
        self._world.Barrier()
        _unlink_shared_memory()
        # Finalising waits for every rank. Without it a rank's exit code shows at once, but any
        # other launcher would take its exit for a crash.
        self._finalizes = self.leaves_together = rendezvous.launcher != "polyaccel"

    def _start(self, rank: int, size: int, is_one_host: bool) -> Any:
        if is_one_host and sys.platform == "linux":
            for name in _INTERFACE_VARIABLES:
                os.environ.setdefault(name, "lo")
        is_first, self._started_here = not self._started_here, True
        mpi = _start_mpi(rank, size)
        if is_first:
            atexit.register(self._finalize, mpi, os.getpid())
        return mpi

    def _finalize(self, mpi: Any, pid: int) -> None:
        if self._finalizes and pid == os.getpid() and not mpi.Is_finalized():
            mpi.Finalize()

    def adopt(self, row: DeviceSpec | None, index: int, timeout: float) -> None:
        self._mpi = sys.modules["mpi4py.MPI"]
        self._world = self._mpi.COMM_WORLD.Dup()  # Apart from the script's own messages.

    def leave(self) -> None:
        # MPI cannot start twice, so it is finalised only at exit.
        self._world.Free()

    def abandon(self) -> None:
        self._world, self._finalizes = None, False

    def running(self) -> RunningGroup | None:
        mpi = sys.modules.get("mpi4py.MPI")
        if mpi is None or self._started_here or not mpi.Is_initialized() or mpi.Is_finalized():
            return None
        world = mpi.COMM_WORLD
        return RunningGroup(world.rank, world.size) if world.size > 1 else None

    def open_directory(
        self, host: str | None, port: int, rank: int, size: int, timeout: float
    ) -> ShareAddress:
        """A broadcast from rank 0."""
        world = self._start(rank, size, host == "127.0.0.1").COMM_WORLD
        self._finalizes = True  # Also if another framework's engine carries the collectives.
        text = bytearray(_ADDRESS_BYTES)
        request = world.Ibcast(text) if rank else None

        def share(address: str | None) -> str | None:
            if address:
                world.Ibcast(bytearray(address.encode().ljust(_ADDRESS_BYTES))).Wait()
            return text.decode().strip() if request is not None and request.Test() else None

        return share

    def _wait(self, request: Any) -> None:
        """MPI's own wait spins, and takes a core from the very rank that it waits for."""
        self._pending = request  # It holds the buffers, which MPI may write even if we give up.
        start = time.monotonic()
        while not request.Test():
            self.check_job()
            waited = time.monotonic() - start
            time.sleep(0 if waited < _SPIN_SECONDS else min(waited / 20, 0.01))

    def gather(self, buffer: Array) -> Array:
        rows = np.empty((self._world.size, buffer.size), np.uint8)
        if buffer.size <= _POLLED_BYTES:  # A call's first round, in which ranks wait for others.
            self._wait(self._world.Iallgather(buffer, rows))
        else:
            self._world.Allgather(buffer, rows)
        return rows

    def gather_to_main(self, buffer: Array) -> Array:
        rows = np.empty((0 if self._world.rank else self._world.size, buffer.size), np.uint8)
        self._world.Gather(buffer, rows if len(rows) else None)
        return rows

    def broadcast(self, buffer: Array, src: int) -> Array:
        self._world.Bcast(buffer, src)
        return buffer

    def sum(self, buffer: Array) -> Array:
        self._world.Allreduce(self._mpi.IN_PLACE, buffer)
        return buffer

    def densify(self, value: Any) -> Any:
        if isinstance(value, np.ma.MaskedArray):
            raise errors.InvalidTypeError("A collective would drop the mask. Pass .filled(value).")
        return value

    def like(self, array: Array, tensor: Any) -> Array:
        return array


COLLECTIVES = MpiCollectives()
