"""What the tests share: oracles, bounds, inputs and models. It has no tests of its own."""
