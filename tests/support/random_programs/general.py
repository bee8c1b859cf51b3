"""A random def of a few statements of any kind, some of which move into defs that it calls."""

from tests.support.random_programs.program import FLOATS, INTEGERS, SMALL, Program, mentions
from tests.support.random_programs.statements import Statement


class GeneralProgram(Program):
    def __init__(self, rng, family, extents):
        super().__init__(rng, family, extents)
        self.written, self.unread, self.declared = [], [], []
        self.has_decisions = False
        self.positions = []  # each is a tensor that decisions read, and its statement
        self.has_fractions = family in ("smooth", "peaks")
        self.is_focused = family in ("rounded", "linear", "peaks")  # short, so that one wrong bit shows
        self.is_plain = self.chance(0.7 if self.is_focused else 0.1)  # few tensors are read at other than bare indices
        self.decision_rate = 0.3 if family in ("rounded", "linear") else 0.04
        # One kind of fault a program: with two, either may be met first.
        self.fault = (
            None if self.is_focused else rng.choice([None] * 12 + ["subscript", "lookup", "lookup", "division"])
        )

    def input_type(self):
        return self.rng.choice({"smooth": ["float64"], "integer": INTEGERS}.get(self.family, FLOATS * 3 + SMALL))

    def stored_type(self):
        return self.rng.choice({"smooth": ["float64"], "integer": INTEGERS}.get(self.family, FLOATS))

    def is_typical(self):
        return self.has_decisions or self.family not in ("rounded", "linear")

    def statement(self, is_last):
        return Statement(self)

    def case(self):
        count = self.rng.choice([1, 1, 1, 1, 2, 2] if self.is_focused else [1, 1, 1, 2, 2, 3, 4])
        accumulates = self.family in ("whole", "integer", "rounded") and count <= 2 and self.chance(0.12)
        lines, called = [], {}
        for position in range(count):
            statement = self.statement(is_last=position == count - 1)
            if self.written and statement.may_update and (accumulates or self.chance(0.35)):
                lines.append(statement.update(self.rng.choice(self.written)))
            else:
                lines.append(statement.first(accumulates))
                if statement.declares:
                    self.declared.append(statement.target)
                if not accumulates and self.can_pass_inputs(lines[-1], statement.target) and self.chance(0.2):
                    called[len(lines) - 1] = statement.target
            if statement.operator in ("min=", "max=") and position < count - 1:
                lines.append(statement.made_finite())
        outputs = [tensor for tensor in self.written if tensor in self.unread or accumulates or self.chance(0.25)]
        helpers = ""
        for position, target in called.items():
            helper, lines[position] = self.as_call(lines[position], target)
            helpers += helper
        start = [line for tensor, statement in self.positions for line in (str(tensor), statement)]
        start += [str(tensor) for tensor in self.declared if tensor not in outputs]
        magnitude = max(tensor.magnitude for tensor in self.written)
        return self.case_of(
            map(self.result, outputs), start + lines, helpers, accumulates=accumulates, magnitude=magnitude
        )

    def can_pass_inputs(self, line, target):
        """A parameter needs a type, which is not known here for an undeclared tensor."""
        return all(t in self.declared or t is target or not mentions(line, t.name) for t in self.written)

    def result(self, tensor):
        return str(tensor) if tensor in self.declared else tensor.name

    def as_call(self, line, target):
        """A def that holds the statement, and its call."""
        name, tensors = f"write_{target.name}", [*self.parameters, *(t for t, _ in self.positions), *self.written]
        passed = [tensor for tensor in tensors if tensor is not target and mentions(line, tensor.name)]
        text, arguments = self.definition(name, passed, [self.result(target)], [line])
        return text, f"{target.name} = {name}({', '.join(arguments)})"
