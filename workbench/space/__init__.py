"""Design spaces: the rules that turn a kernel into sketches, and the default schedule."""
