"""The built-in ops and modules: arguments, destinations, gradients and errors."""
