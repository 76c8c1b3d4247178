"""A GPU machine without GPUs. Only NVML and the card are pretended; the programs are real processes."""
