"""The GPU emulator: it runs a lowered program with numpy, and watches every access.

All threads of several blocks run each instruction together. That is only one of the orders that a
GPU may choose, so the emulator reports every pair of accesses whose order nothing fixes.
"""
