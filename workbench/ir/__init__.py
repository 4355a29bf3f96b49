"""The block IR: types, index forms, expressions, blocks, loops and kernels, and their printer.

Every node is immutable. A kernel means what running its blocks in loop order means; loop kinds,
scopes and annotations never change that meaning.
"""
