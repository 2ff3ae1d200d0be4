"""Short ways to write an agent's run, and to play it through the real SDK."""

import random

from otel_loopguard import decision, should_stop

NAMES = ["birch", "cedar", "dahlia", "elm", "fennel", "ginkgo", "hazel", "iris", "juniper", "kale", "larch", "maple"]
MORE_NAMES = [*NAMES, "nettle", "olive", "poppy", "quince", "rowan", "sorrel", "thyme", "violet", "willow", "yarrow"]


def step(tool=None, arguments="{}", result="ok", **options):
    return (tool, arguments, result), options


def run(rig, steps):
    """Returns the last decision, and how many steps ran."""
    with rig.agent():
        for count, (arguments, options) in enumerate(steps, 1):
            rig.step(*arguments, **options)
            if should_stop():
                return decision(), count
        return decision(), count


def repeated(*steps, times=20):
    return list(steps) * times


def each_time(make, times=30):
    """The steps that `make(index, random)` gives, which may be one or a list."""
    rng = random.Random(7)
    made = [make(index, rng) for index in range(times)]
    return [each for one in made for each in (one if isinstance(one, list) else [one])]


def token(rng, length=12):
    return f"{rng.getrandbits(4 * length):0{length}x}"


def prose(rng, words=30):
    return " ".join("".join(rng.choices("bcdfghklmnprstvaeiou", k=6)) for _ in range(words))
