"""The build, the installed package, the docs and the source tree."""
