"""Python source to IR, through `ast`. No text is ever executed.

`text.parse` reads strings and `decorator.kernel` reads functions. Each makes a `Definition`: a
syntax tree and what its outer names stand for. The parser that reads one is built up in layers:
`expressions`, `variables`, `statements`, and `calls`, which inlines the user's own functions.
`arrays` goes on from there for numpy's slices and expressions, and `untyped` has it read a function
for each kind of call.
"""
