"""The code that Numba compiles. Any change in this folder gives the cache of machine code a new name."""
