"""The built-in ops, a file for each family: its functions, its reference and its description."""
