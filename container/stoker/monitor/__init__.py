"""The monitor process, which watches the GPUs through NVML."""
