"""digits.py under DistributedDataParallel: two local processes each learn from half of every batch.

python examples/digits_ddp.py --epochs 8

The twin still takes whole batches in one process, so it also checks the averaging of the gradients.
"""

from __future__ import annotations

import os
import sys
import tempfile
from pathlib import Path

import torch
from digits import batches, digits, epochs_argument, tcdsl_network, train_beside_twin, trainer
from torch import Tensor, distributed
from torch.nn.parallel import DistributedDataParallel

PROCESSES = 2


def work(rank: int, rendezvous: str, epochs: int) -> None:
    torch.set_num_threads(max(1, torch.get_num_threads() // PROCESSES))  # tcdsl follows this
    distributed.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=PROCESSES)
    network = tcdsl_network()
    local_step = trainer(DistributedDataParallel(network))

    def step(images: Tensor, labels: Tensor) -> float:
        loss = torch.tensor(local_step(images[rank::PROCESSES], labels[rank::PROCESSES]))
        distributed.all_reduce(loss)
        return float(loss) / PROCESSES

    together = True
    if rank == 0:
        together = train_beside_twin(network, step, epochs)
    else:
        images, labels = digits()
        for epoch in range(1, epochs + 1):
            for batch in batches(epoch, images, labels):
                step(*batch)
    distributed.barrier()
    distributed.destroy_process_group()
    sys.exit(0 if together else 1)


def main() -> int:
    epochs = epochs_argument(__doc__)
    # Left alone, gloo listens on the address of the host's name.
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    with tempfile.TemporaryDirectory() as folder:
        os.environ.setdefault("TCDSL_CACHE_DIR", str(Path(folder, "cache")))  # one for all the processes
        try:
            torch.multiprocessing.spawn(work, (Path(folder, "rendezvous").as_uri(), epochs), nprocs=PROCESSES)
        except torch.multiprocessing.ProcessExitedException as error:
            print(error, file=sys.stderr)
            return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
