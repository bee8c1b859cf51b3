"""A planner that answers with random plans from the whole of the GPU tuner's space, by way of a record's JSON.

f = following(function, Recipe(gpu_planner=(planner := RandomPlanner(seed))));  run(f, x);  planner.plans

Some steps are the tuner's own. Others edit the record blindly, as a person might: whatever is accepted must be right.
"""

import itertools
import json
import random

from tcdsl.driver.gpu_records import choice_name, decode, encode
from tcdsl.schedule.gpu.space import space_of

NUMBERS = [-1, 0, 1, 1, 2, 2, 3, 4, 4, 5, 7, 8, 8, 16, 32, 48, 64, 128, 256, 512, 1024, 2048]


def edited(value, indices, chance):
    match value:
        case bool():
            return not value
        case int():
            return chance.choice(NUMBERS)
        case dict():
            return {**value, chance.choice([*indices, *indices, "stranger"]): chance.randrange(-1, 10)}
        case [str(), *_]:
            return chance.sample(*chance.choice([(value, len(value))] * 3 + [(indices, min(len(indices), 2))]))
        case [_, *_]:
            place = chance.randrange(len(value))
            return [*value[:place], edited(value[place], indices, chance), *value[place + 1 :]]
    return chance.choice([None, "float16", "bfloat16", "float32"])


class RandomPlanner:
    def __init__(self, seed, kind=None):
        """With `kind`, a nest that has plans of that kind starts from one."""
        self.seed, self.kind, self.plans = seed, kind, {}

    def __call__(self, choice):
        space, name = space_of(choice), choice_name(choice)
        plan = decode(self.plans.get(name), space)  # a nest that is no product after all is asked about again
        if plan is None:
            self.plans[name] = self._drawn(space, random.Random(f"{self.seed} {name}"))
            plan = decode(self.plans[name], space)
        return plan

    def _drawn(self, space, chance):
        starts = [*map(encode, [space.default, *itertools.islice(space.alternatives(), 40)])]
        data = chance.choice([each for each in starts if each["kind"] == self.kind] or starts)
        indices = list(space.nests[0].extents)
        for left in reversed(range(chance.choice([5, 10, 30]))):
            if left >= 4 and chance.random() < 0.7:  # the tuner's next step might undo a blind one, so those come last
                other = encode(space.mutate(decode(data, space) or space.default, chance))
            else:
                key = chance.choice([key for key in data if key != "kind"] + ["tile"] * 2 * ("tile" in data))
                other = {**data, key: edited(data[key], indices, chance)}
            other = json.loads(json.dumps(other))
            data = other if decode(other, space) else data
        return data

    def __repr__(self):
        return f"RandomPlanner({self.seed!r}): {json.dumps(self.plans)}"
