"""Back ends translate, and decide nothing: `llvm` for CPUs, and the `reference` interpreter."""
