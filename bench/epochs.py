"""Three epochs of Grain, a data loader, over a directory. Each batch then takes time, as on a GPU."""

import sys
import time
import zlib
from pathlib import Path

import grain  # type: ignore[import-not-found]

BATCH, SECONDS_A_SAMPLE, READERS = 100, 0.0002, 4

top = Path(sys.argv[1])
names = Path(sys.argv[2]).read_text().splitlines()
samples = grain.MapDataset.source(names).shuffle(seed=1).repeat(3)
loaded = samples.map(lambda name: zlib.crc32((top / name).read_bytes()))
options = grain.ReadOptions(num_threads=READERS, prefetch_buffer_size=2 * BATCH)
for batch in loaded.to_iter_dataset(options).batch(BATCH):
    time.sleep(len(batch) * SECONDS_A_SAMPLE)
