"""datatrove's four stages of MinHash, with its default settings. It runs in datatrove's own environment.

python datatrove_minhash.py ROWS WORK CORES
"""

import sys

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.dedup import minhash
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.writers import JsonlWriter


def main(rows: str, work: str, cores: int) -> None:
    signatures, buckets, removed = (f"{work}/{name}" for name in ("signatures", "buckets", "removed"))
    writer = JsonlWriter(f"{work}/kept", compression=None)
    stages = [
        ([JsonlReader(rows), minhash.MinhashDedupSignature(signatures)], cores),
        ([minhash.MinhashDedupBuckets(signatures, buckets)], minhash.MinhashConfig().num_buckets),
        ([minhash.MinhashDedupCluster(buckets, removed)], 1),
        ([JsonlReader(rows), minhash.MinhashDedupFilter(removed), writer], cores),
    ]
    for number, (pipeline, tasks) in enumerate(stages):
        logs = f"{work}/logs/{number}"
        LocalPipelineExecutor(pipeline, tasks=tasks, workers=min(cores, tasks), logging_dir=logs).run()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
