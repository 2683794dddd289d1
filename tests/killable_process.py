"""Running a command in a subprocess that can be killed, forked from one that has the imports."""

import multiprocessing
import os
import time

import synthfundus

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "diffusers.schedulers.scheduling_unipc_multistep",
        *(f"synthfundus.commands.{name}" for name in ("prepare", "train", "generate", "publish")),
    ]
)


def _run_command(command, arguments, options, environment):
    from synthfundus.publishing import hub
    from synthfundus.storage import shards
    from synthfundus.training import loop

    os.environ.update(environment)
    # Frequent writes, so that a short run can be killed between many pairs of them.
    shards.ROWS_PER_SHARD, hub.MAX_FILES_PER_COMMIT, loop.CHECKPOINT_INTERVAL_SECONDS = 8, 3, 0.1
    getattr(synthfundus, command)(*arguments, **options)


def run_in_subprocess(command, *arguments, kill_after=None, **options):
    """Run `command`, kill it after `kill_after` seconds if given, and return its duration."""
    process = _CONTEXT.Process(
        target=_run_command, args=(command, arguments, options, dict(os.environ))
    )
    process.start()
    start = time.monotonic()
    process.join(kill_after)
    process.kill()
    process.join()
    assert kill_after is not None or process.exitcode == 0
    return time.monotonic() - start
