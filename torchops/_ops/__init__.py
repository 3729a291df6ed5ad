"""The built-in ops. A family's file has its functions and the description of each of its ops."""
