"""CUDA C from a lowered GPU program, and its compilation with NVRTC."""
