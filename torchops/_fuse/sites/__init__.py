"""One file for each kind of site. Its `matches` offers those that end in a given step."""
