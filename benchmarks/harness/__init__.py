"""What the benchmark commands share: workloads, contenders in worker processes, floors and reports."""
