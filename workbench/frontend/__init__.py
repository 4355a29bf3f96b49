"""Python source to IR, through `ast`. No text is ever executed.

`text.parse` reads strings, and `decorator.kernel` reads functions; both use `statements`.
"""
