"""Facts about kernels: accesses, regions, dependences, dataflow and bounds, and `verify`.

Each question is first put to quick structural rules, which may only answer "safe". What they
cannot show goes to exact integer-set analysis in `presburger`.
"""
