"""LLVM text for CPUs (`emit`), its compiler and loader (`jit`), and the thread pool (`pool`)."""
