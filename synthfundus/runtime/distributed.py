"""Coordination of the processes that `torchrun` or `accelerate launch` starts.

Every rank runs the same code and sees the same files. Only the main process (rank 0) reads the
clock and writes shared files. In a single process, every collective here is a no-op.
"""

import atexit
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from datetime import timedelta
from functools import cache
from typing import Any, NamedTuple

from .device_choice import uses_cuda
from .errors import UserError

# Other ranks wait while the main process prepares the data, which can take hours.
_TIMEOUT = timedelta(days=2)


class _ProcessGroup(NamedTuple):
    rank: int = 0
    world_size: int = 1
    gloo_group: Any = None


_active_group: _ProcessGroup | None = None


def is_main_process() -> bool:
    """Return whether the launcher made this process rank 0, or there is no launcher."""
    return _get_launched_world_size() == 1 or os.environ.get("RANK", "0") == "0"


def get_rank() -> int:
    """Return this process's rank in the active group, or 0 without one."""
    return _active_group.rank if _active_group else 0


def get_world_size() -> int:
    """Return the size of the active group, which is 1 inside `run_on_main_process`."""
    return _active_group.world_size if _active_group else 1


def check_process_group() -> None:
    """Raise `UserError` if a launcher started several ranks of a single-process command."""
    if _active_group is None and _get_launched_world_size() > 1:
        raise UserError(
            "Only `train` and `generate` support several ranks; run this as one process."
        )


@contextmanager
def join_process_group() -> Iterator[None]:
    """Activate the group of all launched ranks for a block or a decorated function."""
    if _get_launched_world_size() == 1 or _active_group is not None:
        yield
        return
    from torch import distributed

    # After a failure, other ranks may be blocked in a collective, and teardown would wait for them.
    atexit.unregister(distributed.destroy_process_group)
    with _activate_group(_init_process_group()):
        yield
    atexit.register(distributed.destroy_process_group)


def all_gather[Value](value: Value) -> list[Value]:
    """Wait for all ranks, and return each one's picklable `value` in rank order."""
    values = [value] * get_world_size()
    if _active_group and _active_group.world_size > 1:
        from torch import distributed

        distributed.all_gather_object(values, value, _active_group.gloo_group)
    return values


def barrier() -> None:
    """Wait until all ranks reach this call."""
    all_gather(None)


def run_independently() -> AbstractContextManager[None]:
    """Return a context in which this rank acts as a single process, with no collectives."""
    return _activate_group(_ProcessGroup())


def run_on_main_process[Result](function: Callable[[], Result]) -> Result:
    """Call `function` on rank 0 as a single process, and broadcast its result or user error.

    All ranks must call it, and all raise a `UserError` or `OSError` that `function` raises.
    """
    if get_world_size() == 1:
        return function()
    outcome: tuple[Any, Exception | None] = None, None
    if get_rank() == 0:
        try:
            with run_independently():
                outcome = function(), None
        except (UserError, OSError) as error:
            outcome = None, error
    result, failure = all_gather(outcome)[0]
    if failure is not None:
        raise failure
    return result


@contextmanager
def enter_on_main_process[Result](context: AbstractContextManager[Result]) -> Iterator[Result]:
    """Enter `context`, such as a file lock, on rank 0 only, and broadcast the value it yields."""
    with ExitStack() as stack:
        yield run_on_main_process(lambda: stack.enter_context(context))


def _get_launched_world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


@contextmanager
def _activate_group(group: _ProcessGroup) -> Iterator[None]:
    global _active_group
    previous_group, _active_group = _active_group, group
    try:
        yield
    finally:
        _active_group = previous_group


@cache
def _init_process_group() -> _ProcessGroup:
    import torch
    from accelerate import PartialState

    state = PartialState(cpu=not uses_cuda())
    if state.num_processes != _get_launched_world_size():
        raise UserError("WORLD_SIZE is set, but not by a launcher; use torchrun, or unset it.")
    # Gloo, so that a waiting rank leaves its GPU idle and NCCL keeps its short timeout.
    gloo_group = torch.distributed.new_group(backend="gloo", timeout=_TIMEOUT)
    return _ProcessGroup(state.process_index, state.num_processes, gloo_group)
