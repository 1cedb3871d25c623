"""Run a generated job on stock torch, patched, and as a plain reference, and compare the three.

It uses only `compat.apply_all`, so it also judges another commit's package: put that first on PYTHONPATH.
"""

import contextlib
import logging
import multiprocessing
import multiprocessing.connection
import os
import pickle
import signal
import tempfile
import time
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from hypothesis import Phase, event, settings
from local_ranks import join_group, ranks_context
from peak import peak_bytes
from torch.utils._pytree import tree_flatten, tree_map

import compat

PEAK_RATIO = 1.02
# A stock job that is cut short only has less to say, so it may be taken for hung much sooner.
STOCK_SECONDS, PATCHED_SECONDS = 15, 120


def jobs(in_ci):
    """Settings for a test of that many jobs, or of DIFFERENTIAL_JOBS. DIFFERENTIAL_SHRINK shrinks faults."""
    phases = [Phase.explicit, Phase.generate] + [Phase.shrink] * ("DIFFERENTIAL_SHRINK" in os.environ)
    count = int(os.environ.get("DIFFERENTIAL_JOBS", in_ci))
    return settings(max_examples=count, phases=phases, report_multiple_bugs=False)


@dataclass
class Result:
    """By rank, what a job returned and its peak in bytes; or else how it failed."""

    values: list = field(default_factory=list)
    peaks: list = field(default_factory=list)
    error: str = ""
    hung: bool = False

    @property
    def finished(self):
        return not (self.error or self.hung)


def _call(function, args, measure):
    values = []
    torch.manual_seed(0)

    def step():
        torch.empty(1)  # a peak needs one allocation
        # A peak needs no record of the ops, which would take the profiler much of its time.
        torch.autograd._enable_record_function(False)
        try:
            values.append(function(*args))
        finally:
            torch.autograd._enable_record_function(True)

    peak = peak_bytes(step, torch.device("cpu")) if measure else step()
    return tree_map(lambda leaf: leaf.detach() if isinstance(leaf, torch.Tensor) else leaf, values[0]), peak


def _forget_graphs():
    torch.compiler.reset()


def _serve(pipe, is_patched, rank, world, folder):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.getLogger("compat").setLevel(logging.ERROR)
    if is_patched:
        compat.apply_all()
    if world:
        join_group("gloo", rank, world, folder)
    pipe.send_bytes(b"")
    with contextlib.suppress(EOFError):
        while request := pipe.recv_bytes():
            try:
                reply = _call(*pickle.loads(request))
                if world:
                    dist.barrier()  # fails or hangs if the job left the ranks out of step
            except BaseException:  # the errors of distributed checkpoints are no Exception
                reply = traceback.format_exc()
            pipe.send_bytes(pickle.dumps(reply))


class Workers:
    """Processes that run job after job. With `world` they are a gloo group, made anew after a failure."""

    def __init__(self, *, patched, world=0, seconds=None):
        self.patched, self.world = patched, world
        self.seconds = seconds or (PATCHED_SECONDS if patched or not world else STOCK_SECONDS)
        self.processes, self.pipes = [], []

    def _start(self):
        context, self.folder = ranks_context(["pytest", "hypothesis"]), tempfile.TemporaryDirectory()
        for rank in range(self.world or 1):
            ours, theirs = context.Pipe()
            process = context.Process(
                target=_serve, args=(theirs, self.patched, rank, self.world, self.folder.name), daemon=True
            )
            process.start()
            theirs.close()
            self.processes.append(process)
            self.pipes.append(ours)
        for pipe in self.pipes:
            pipe.recv_bytes()

    def stop(self):
        for process in self.processes:
            with contextlib.suppress(ProcessLookupError):
                os.kill(process.pid, signal.SIGKILL)
            process.join()
        if self.processes:
            self.folder.cleanup()
        self.processes, self.pipes = [], []

    def run(self, function, *args, measure=False):
        """`function` is at a module's top level, and returns plain tensors and values in any containers."""
        if not self.processes:
            self._start()
        for pipe in self.pipes:
            pipe.send_bytes(pickle.dumps((function, args, measure)))
        replies, deadline = {}, time.monotonic() + self.seconds
        while waiting := [pipe for pipe in self.pipes if pipe not in replies]:
            ready = multiprocessing.connection.wait(waiting, max(deadline - time.monotonic(), 0))
            if not ready:
                self.stop()
                return Result(hung=True)
            try:
                reply = replies[ready[0]] = pickle.loads(ready[0].recv_bytes())
            except (EOFError, ConnectionResetError):
                self.stop()
                return Result(error="a process died")
            if isinstance(reply, str):
                if self.world:
                    self.stop()
                return Result(error=reply)
        values, peaks = zip(*(replies[pipe] for pipe in self.pipes), strict=True)
        return Result(list(values), list(peaks))


def difference(got, want, *, tolerance=0.0):
    """The first place where two trees differ, or "". With no tolerance, tensors are equal bit for bit."""
    (got_leaves, got_shape), (want_leaves, want_shape) = tree_flatten(got), tree_flatten(want)
    if got_shape != want_shape:
        return f"got {got}, not {want}"
    for place, (ours, theirs) in enumerate(zip(got_leaves, want_leaves, strict=True)):
        if not _equal(ours, theirs, tolerance):
            return f"value {place}: got {ours}, not {theirs}"
    return ""


def _equal(got, want, tolerance):
    if isinstance(got, float) and isinstance(want, float):
        got, want = torch.tensor(got, dtype=torch.float64), torch.tensor(want, dtype=torch.float64)
    if not (isinstance(got, torch.Tensor) and isinstance(want, torch.Tensor)):
        return type(got) is type(want) and got == want
    if got.shape != want.shape or got.dtype != want.dtype:
        return False
    return torch.allclose(got, want, rtol=tolerance, atol=tolerance, equal_nan=True)


class Comparison:
    """Stock and patched workers for one area. Use it as a context manager, in a fixture."""

    def __init__(self, world=0, stock_seconds=None):
        self.stock = Workers(patched=False, world=world, seconds=stock_seconds)
        self.patched = Workers(patched=True, world=world)
        self.plain = Workers(patched=False) if world else self.stock

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for workers in (self.stock, self.patched, self.plain):
            workers.stop()

    def check(self, job, run, reference, *, tolerance=1e-4, reorders=False, causes=(), peak=True, copied=0):
        """Hold `run(job)` on each rank to `reference(job)`, which gives each rank's value from one process.

        The reference raises for bad input, and patched torch must then refuse whatever stock refuses.
        `tolerance` is for comparing with the reference. `reorders` allows it against stock too, for a job
        in which a patch must reorder a sum. `causes` are texts, one of which an error of patched torch
        must hold; only a job that stock gets wrong may raise one. `copied` is the size in bytes of a
        copy that the job asks for and stock drops, which the patched peak may hold too.
        """
        want = self.plain.run(reference, job)
        assert not want.hung, "the reference hangs"
        stock, patched = self._run_both(run, job, peak)
        assert not patched.hung or (stock.hung and not want.finished), "patched torch hangs"
        if not want.finished:
            assert BAD_INPUT in want.error, want.error
            event("bad input")
            assert stock.finished or not patched.finished, f"only stock torch refuses this:\n{stock.error}"
            return
        (expected,) = want.values
        if stock.finished and not difference(stock.values, expected, tolerance=tolerance):
            event("stock is right")
            assert patched.finished, f"only patched torch raises:\n{patched.error}"
            changed = difference(patched.values, stock.values, tolerance=tolerance * reorders)
            assert not changed, f"patched torch differs from stock, which is right: {changed}"
            if peak:
                self._check_peak(job, run, stock, patched, copied)
        elif patched.finished:
            event("only patched is right")
            wrong = difference(patched.values, expected, tolerance=tolerance)
            assert not wrong, f"patched torch is wrong, as is stock: {wrong}\n{stock.error}"
        else:
            event("patched raises where stock is wrong")
            assert any(cause in patched.error for cause in causes), f"no cause is named:\n{patched.error}"

    def check_compiled(self, job, run, reference, **options):
        """The same for a job that compiles. Its peak is that of a second run, which finds the graphs made."""
        for workers in (self.stock, self.patched):
            workers.run(_forget_graphs)
        for peak in (False, True):
            self.check(job, run, reference, peak=peak, **options)

    def _run_both(self, run, job, peak):
        """Ranks mostly wait for each other, so the two groups run at once."""
        if not self.stock.world:
            return self.stock.run(run, job, measure=peak), self.patched.run(run, job, measure=peak)
        with ThreadPoolExecutor(1) as pool:
            stock = pool.submit(self.stock.run, run, job, measure=peak)
            patched = self.patched.run(run, job, measure=peak)
        return stock.result(), patched

    def _check_peak(self, job, run, stock, patched, copied):
        """A first run fills caches, and gloo's threads free some buffers early or late, so it tries again."""
        ours, theirs = max(patched.peaks), max(stock.peaks)
        for _ in range(8):
            if ours - copied <= PEAK_RATIO * theirs:
                return
            ours = min(ours, max(self.patched.run(run, job, measure=True).peaks))
            theirs = max(theirs, *self.stock.run(run, job, measure=True).peaks)
        assert ours - copied <= PEAK_RATIO * theirs, f"patched peaks at {ours} bytes, and stock at {theirs}"


class BadInput(Exception):
    """A reference raises this for a job that has no right result. Any other error is the test's own."""


BAD_INPUT = f"{BadInput.__name__}:"
