"""Tests that are short by default, and long with --stress."""
