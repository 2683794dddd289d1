"""The script that both ranks of `test_ranks.py` run. It ends with the main process killed."""

import json
import os
import signal
import sys
from pathlib import Path

import torch

from synthfundus import UserError, generate, sweep, train
from synthfundus.storage import shards
from synthfundus.training import loop
from synthfundus.training.state import TrainingState


def sum_weights(network):
    return sum(float(weight.detach().double().abs().sum()) for weight in network.parameters())


def main(plan):
    report, advance, save = {"steps": []}, TrainingState.advance, TrainingState.save

    def advance_and_record(state):
        advance(state)
        sums = map(sum_weights, (state.network, state.ema_network))
        report["steps"].append([state.step, *sums])

    def save_and_kill(state, path):
        save(state, path)
        if path.name.startswith("denoiser") and state.step == 1:
            os.kill(os.getpid(), signal.SIGKILL)

    shards.ROWS_PER_SHARD, loop.CHECKPOINT_INTERVAL_SECONDS = 8, -1
    TrainingState.advance = advance_and_record
    report["trained"] = train(plan["pair_data"], **plan["resumed"])
    TrainingState.advance = advance
    report["generated"] = generate(**plan["generate"])
    report["estimate"] = train(plan["data"], recipe="smoke", dry_run=True)
    failing_calls = {
        "missing_model_error": lambda: generate(model="absent"),
        "unsupported_command_error": lambda: sweep(**plan["sweep"]),
    }
    for key, call in failing_calls.items():
        try:
            call()
        except UserError as error:
            report[key] = str(error)
    report["world_size"] = torch.distributed.get_world_size()
    Path(plan["directory"], f"rank{os.environ['RANK']}.json").write_text(json.dumps(report))

    TrainingState.save, loop._MAX_OVERHEAD_FRACTION = save_and_kill, 1e9
    train(plan["data"], **plan["killed"])


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
