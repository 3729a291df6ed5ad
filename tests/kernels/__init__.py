"""The functions and the loops, on each device and instruction set."""
