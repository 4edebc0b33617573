"""One of two gloo ranks that train with checkpoints: resuming_rank.py DATASET DIRECTORY RANK RUN.

The run `killed` goes through two epochs, then starts again and is killed in the second one. The
run `resumed` goes on from its checkpoint. Each step appends a line to the run's log.
"""

import datetime
import json
import os
import signal
import sys
from pathlib import Path

import torch
from torchdata.stateful_dataloader import StatefulDataLoader

import shardmill

KILL_STEP = 8


def train(dataset_directory, log_path, checkpoint=None):
    """Yields a checkpoint after each step."""
    dataset = shardmill.open(dataset_directory).torch(16, as_tuple="id", shuffle=7)
    loader = StatefulDataLoader(dataset, None, num_workers=2, multiprocessing_context="fork")
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    if checkpoint:
        model.load_state_dict(checkpoint["model"])
        loader.load_state_dict(checkpoint["loader"])
    for epoch in range(checkpoint["epoch"] if checkpoint else 0, 2):
        dataset.set_epoch(epoch)
        for ids in loader:
            model.zero_grad()
            model(ids.float()[:, None]).mean().backward()
            model.module.weight.data -= 0.01 * model.module.weight.grad
            with log_path.open("a") as log:
                print(json.dumps([epoch, ids.tolist(), model.module.weight.item()]), file=log)
            yield {"epoch": epoch, "model": model.state_dict(), "loader": loader.state_dict()}


def main(dataset_directory, directory, rank, run):
    store = torch.distributed.FileStore(f"{directory}/{run}.store", 2)
    timeout = datetime.timedelta(minutes=5)
    torch.distributed.init_process_group(
        "gloo", store=store, rank=int(rank), world_size=2, timeout=timeout
    )
    log_path, checkpoint_path = Path(directory, f"{run}-{rank}"), Path(directory, "checkpoint")
    if run == "resumed":
        list(train(dataset_directory, log_path, torch.load(checkpoint_path)))
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
        return
    list(train(dataset_directory, Path(directory, f"unbroken-{rank}")))
    for step, checkpoint in enumerate(train(dataset_directory, log_path), 1):
        if step == KILL_STEP:
            if rank == "0":  # Both ranks resume from the first one's state.
                torch.save(checkpoint, checkpoint_path)
            store.set(rank, "")
            store.wait(["0", "1"], timeout)
            os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main(*sys.argv[1:])
