"""Random scatters that send tens of thousands of terms to one element, and the gathers whose gradients do.

Y0(P0(i), c) +=! X0(i, c)                  Y0(i, c) = X0(P0(i), c)
"""

from tests.support.random_programs.indices import Indices
from tests.support.random_programs.program import Program, Tensor


def long_case(rng, family):
    program = Program(rng, family)
    indices, count = Indices(program), rng.randint(50_000, 150_000)
    inner = rng.choice([1, 1, 3, 200])
    points = [indices.new_index(program.size(n)) for n in [count // inner, inner][: 1 + (inner > 1)]]
    cells = program.size(rng.choice([3, 300, count // 10, count // 2, 2 * count]))
    axes = [(cells, crowded_subscript(indices, points, cells))]
    if program.chance(0.3):
        channel = indices.new_index(program.size(rng.choice([2, 3, 8])))
        axes.insert(rng.randint(0, 1), (indices.extents[channel], channel))
    dims, subscripts = map(list, zip(*axes, strict=True))
    every = list(indices.extents)
    clauses = [f"{index} in {bounds}" for index, bounds in indices.ranges.items()]
    if program.chance(0.2):
        clauses.append(f"if {points[0]} % 5 != 1")
    where = f" where {', '.join(clauses)}"
    if family == "gather":
        table, target = program.parameter("X", "float32", dims), Tensor("Y0", "float32", indices.dims(every))
        return program.case_of([str(target)], [f"{target.at(every)} = {table.at(subscripts)}{where}"])
    target, lines = Tensor("Y0", "float32", dims), []
    value = program.parameter("X", "float32", indices.dims(every)).at(every)
    if program.chance(0.2):
        value = rng.choice([f"{value} * 0.25", f"abs({value})", f"-{value} / -2"])
    start = rng.choice(["reset", "reset", "statement", "out"])
    if start == "statement":
        own = "ab"[: len(dims)]
        lines.append(f"{target.at(own)} = {program.parameter('X', 'float32', dims).at(own)}")
    lines.append(f"{target.at(subscripts)} +={'!' * (start == 'reset')} {value}{where}")
    return program.case_of([str(target)], lines, accumulates=start == "out")


def crowded_subscript(indices, points, cells):
    """Most points go to one or two of the cells, of which there are at least three."""
    program, rng = indices.program, indices.rng
    size, dims = program.value_of(cells), indices.dims(points)
    first, last = points[0], points[-1]
    if program.chance(0.35):
        return rng.choice(
            [
                f"min({first} + {last}, {cells} / {size // 2 + 1} + 1)",
                f"max({first} - {dims[0]} + 3, 0)",
                f"{first}*{first} % 3",
                f"2*{first} / {dims[0]}",
                f"({first} % 7 == 0 ? {last} % {cells} : 1)",
            ]
        )
    numbers, shape = program.numbers, program.shape(dims)
    values = numbers.choice(numbers.integers(0, size, rng.randint(1, 2)), shape)
    strays = numbers.random(shape) < rng.choice([0, 0.1])
    values[strays] = numbers.integers(0, size, strays.sum())
    if program.chance(0.3):
        return f"int(floor({program.parameter('G', 'float32', dims, values / 4).at(points)} * 4))"
    return program.parameter("P", rng.choice(["int32", "int64", "uint32"]), dims, values).at(points)
