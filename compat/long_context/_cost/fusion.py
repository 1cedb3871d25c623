"""Which kernels Inductor merges, and the order in which it then runs them."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from torch.fx import Node

from compat._graph import hints, read
from compat.long_context._cost.kernels import Kernel, Kind

# Inductor's limit on the distance between two kernels that only share an input.
_REACH = 64
# Triton holds a row of this length in registers.
_SHORT_ROW = 1024


def _has_padded_rows(node: Node) -> bool:
    """On a GPU, Inductor aligns the long rows that it writes to 128 bytes, so they fit no other buffer."""
    value, width = read.tensors(node)[0], math.prod(hints.shape(node)[-1:])
    is_exempt = value.is_cpu or read.op_name(node) == "prims.fma"  # softmax's gradient keeps its strides
    return not is_exempt and width > 1024 and width * value.dtype.itemsize % 128 != 0


@dataclass(eq=False)
class Launch:
    """Kernels that run as one. Sets of kernels are bit masks of their positions."""

    kernels: list[Kernel]
    members: int
    ancestors: int

    @property
    def first(self) -> int:
        return (self.members & -self.members).bit_length()

    @property
    def last(self) -> int:
        return self.members.bit_length()

    @property
    def is_call(self) -> bool:
        return self.kernels[0].kind is Kind.CALL

    @property
    def is_on_cpu(self) -> bool:
        return read.tensors(self.kernels[0].node)[0].is_cpu

    @property
    def reads(self) -> set[Node]:
        return {value for kernel in self.kernels for value in kernel.reads}

    @property
    def writes(self) -> list[Node]:
        return [value for kernel in self.kernels for value in kernel.writes]

    def _upstream(self, kernel: Kernel) -> set[Kernel]:
        """The kernels of this launch that must run before it."""
        found, needed = set[Kernel](), set(kernel.reads)
        for other in reversed(self.kernels):
            if not needed.isdisjoint(other.writes):
                found.add(other)
                needed |= other.reads
        return found

    def keeps_in_registers(self, maker: Kernel, value: Node) -> bool:
        """For a value that no other launch reads. It is stored if it must wait for a long reduction."""
        if self.is_call or self.is_on_cpu:  # which keeps a row in a small buffer
            return not self.is_call
        readers = [kernel for kernel in self.kernels if value in kernel.reads]
        between = set[Kernel]().union(*map(self._upstream, readers)) - self._upstream(maker) - {maker}
        return not any(
            kernel.kind is Kind.ROW_REDUCTION and kernel.extent > _SHORT_ROW * hints.numel(kernel.node)
            for kernel in between
        )

    def may_overwrite(self, kernel: Kernel) -> Iterator[Node]:
        """The inputs whose memory the kernel may write its result to, if no later launch reads them."""
        if kernel.kind is Kind.POINTWISE and not _has_padded_rows(kernel.node):
            waiting = set(self.kernels) - self._upstream(kernel) - {kernel}
            for source in sorted(kernel.reads - kernel.scattered_reads):
                if not any(source in other.reads for other in waiting):
                    yield source


def _can_share_a_loop(one: Launch, other: Launch) -> bool:
    kernels = [*one.kernels, *other.kernels]
    kinds = {kernel.kind for kernel in kernels}
    if Kind.CALL in kinds or len({kernel.extent for kernel in kernels}) > 1:
        return False
    if Kind.OTHER_REDUCTION in kinds and len(kinds) > 1:
        return False
    written = {value: kernel for kernel in kernels for value in kernel.writes}
    for kernel in kernels:
        for value in kernel.reads & written.keys():
            maker = written[value].kind
            if value in kernel.scattered_reads or maker is Kind.OTHER_REDUCTION:
                return False
    return True


def merge(kernels: Sequence[Kernel], size: Callable[[Node], int]) -> list[Launch]:
    """Greedily, those that share the most bytes first."""
    launch_of: dict[Kernel, Launch] = {}
    maker: dict[Node, Kernel] = {}
    sharers: dict[Node, list[Kernel]] = defaultdict(list)
    for position, kernel in enumerate(kernels):
        ancestors = 0
        for source in (launch_of[maker[value]] for value in kernel.reads if value in maker):
            ancestors |= source.ancestors | source.members
        launch_of[kernel] = Launch([kernel], 1 << position, ancestors)
        maker.update(dict.fromkeys(kernel.writes, kernel))
        if kernel.kind is not Kind.CALL:
            for value in sorted({*kernel.writes, *(kernel.reads - kernel.scattered_reads)}):
                sharers[value].append(kernel)

    shared: dict[tuple[Kernel, Kernel], int] = defaultdict(int)
    for value, users in sharers.items():
        for index, kernel in enumerate(users):
            for later in itertools.islice(users, index + 1, index + _REACH):
                if kernel.extent == later.extent:
                    shared[kernel, later] += size(value)
    launches = dict.fromkeys(launch_of.values())
    for pair in sorted(shared, key=shared.__getitem__, reverse=True):
        one, other = (launch_of[kernel] for kernel in pair)
        if one.ancestors & other.members:
            one, other = other, one
        if one is other or not _can_share_a_loop(one, other):
            continue
        if not other.ancestors & one.members:
            if max(other.last - one.first, one.last - other.first) > _REACH:
                continue
        elif any(
            launch.ancestors & one.members and launch.members & other.ancestors
            for launch in launches
            if launch is not one and launch is not other
        ):
            continue
        one.kernels += other.kernels
        one.members |= other.members
        one.ancestors = (one.ancestors | other.ancestors) & ~one.members
        launch_of.update(dict.fromkeys(other.kernels, one))
        del launches[other]
        for launch in launches:
            if launch.ancestors & one.members:
                launch.ancestors |= one.ancestors | one.members
    return _in_order(sorted(launches, key=lambda launch: launch.first))


def _in_order(launches: list[Launch]) -> list[Launch]:
    """As early as their first kernel, and after all that they read."""
    maker = {value: launch for launch in launches for value in launch.writes}
    done: dict[Launch, None] = {}
    pending = launches[::-1]
    while pending:
        launch = pending[-1]
        missing = {maker[value] for value in launch.reads if value in maker} - {launch}
        if missing := {source for source in missing if source not in done}:
            pending += sorted(missing, key=lambda source: -source.first)
        else:
            done[pending.pop()] = None
    return list(done)
