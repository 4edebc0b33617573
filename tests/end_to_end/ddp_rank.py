"""One of two gloo ranks: python ddp_rank.py DATASET_DIRECTORY STORE_FILE RANK. Prints JSON."""

import datetime
import json
import sys

import torch
from torch.utils.data import DataLoader

import shardmill


def train_epoch(model, loader):
    batches = []
    for ids in loader:
        model(ids.float()[:, None]).sum().backward()
        batches.append(ids.tolist())
    return {"length": len(loader), "batches": batches}


def main(dataset_directory, store_file, rank):
    dataset = shardmill.open(dataset_directory).torch(64, as_tuple="id", shuffle=True)
    timeout = datetime.timedelta(minutes=5)
    store = torch.distributed.FileStore(store_file, 2)
    torch.distributed.init_process_group(
        "gloo", store=store, rank=int(rank), world_size=2, timeout=timeout
    )
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    loaders = [
        DataLoader(dataset, None),
        DataLoader(dataset, None, num_workers=2, multiprocessing_context="fork"),
        DataLoader(dataset, None, num_workers=1, multiprocessing_context="forkserver"),
        DataLoader(dataset, None, num_workers=1, multiprocessing_context="spawn"),
    ]
    epochs = []
    for epoch, loader in enumerate(loaders):
        dataset.set_epoch(epoch)
        epochs.append(train_epoch(model, loader))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
    print(json.dumps(epochs))


if __name__ == "__main__":
    main(*sys.argv[1:])
