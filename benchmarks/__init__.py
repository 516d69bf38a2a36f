"""Speed and memory, beside the fastest peers. Run as `python -m benchmarks`."""
