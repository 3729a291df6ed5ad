"""The test suite. docs/testing.md describes its folders."""
