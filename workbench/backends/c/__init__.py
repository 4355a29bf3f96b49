"""C text: expressions and names, shared by portable C and CUDA."""
