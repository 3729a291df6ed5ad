"""How many elements a step's largest tensor must have for the step to be deferred."""

from typing import NamedTuple


class Least(NamedTuple):
    cpu: int
    gpu: int


ANY_SIZE = Least(0, 0)
# Below these a GPU waits for the host, which a site of few steps keeps longer than the stock ops
# do. On a CPU, a formula must also be worth its compilation.
BUILT_IN, FORMULA = Least(0, 2**24), Least(2**15, 2**24)
# A norm's site saves more passes than the others, and so is worth its host time sooner.
NORM, LONE_NORM = Least(0, 2**23), Least(2**15, 2**23)
# The stock loss takes ten passes or more, in several launches.
LOSS = Least(2**15, 2**20)
# From so many steps on, a site saves the host time too.
LONG = 5
