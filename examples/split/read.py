"""One epoch of webdataset over a node's share of the shards. It prints each sample that it reads."""

import os
import sys
from pathlib import Path

import webdataset  # type: ignore[import-not-found]

shards = sorted(map(str, Path(sys.argv[1]).glob("*.tar")))
task, tasks = int(os.environ["SLURM_LOCALID"]), int(os.environ["SLURM_NTASKS_PER_NODE"])
# sstage has divided the shards among the nodes, so the loader must not do that again.
samples = webdataset.WebDataset(
    shards[task::tasks], nodesplitter=None, shardshuffle=False
)
for sample in samples.decode():
    print("sample", sample["__key__"], sample["cls"], flush=True)
