"""One random statement: its value, its left side, its operator and its clauses."""

from tests.support.random_programs.indices import wide_constant
from tests.support.random_programs.program import Tensor, mentions
from tests.support.random_programs.reads import Reads

MAX_PLAIN_FACTORS = 6


class Statement(Reads):
    declares, may_update = False, True
    depths = (0, 1, 1, 2, 2, 3)

    def expression(self, depth):
        """Its text, and a bound on its magnitude."""
        if depth == 0 or self.chance(0.2):
            if self.chance(0.8):
                return self.read()
            text, magnitude = self.plain_leaf()
            return f"float64({text})" if self.program.family == "smooth" else text, magnitude
        a, x = self.expression(depth - 1)
        if self.chance(0.25):
            return self.rng.choice(self.unary(a, x))
        b, y = self.expression(depth - 1)
        if self.chance(0.2):
            return f"({self.condition()} ? {a} : {b})", max(x, y)
        forms = [(f"{a} * {b}", x * y)] * 4 + [(f"({a} {sign} {b})", x + y) for sign in "++-"]
        forms += [(f"{name}({a}, {b})", max(x, y)) for name in ("min", "max")]
        if self.program.family == "integer":
            divisor = f"({b})" if self.program.fault == "division" else f"({b} == 0 ? 5 : {b})"
            forms += [(f"({a} {sign} {divisor})", x) for sign in "/%"]
            forms += [(f"({a} + 0 {sign} {b} + 0)", x) for sign in ("&", "|", "^", "<<", ">>")]  # no bools
        elif self.program.has_fractions:
            forms += [(f"({a} / (2.5 + cos({b})))", x), (f"bearing({a}, {b})", 2)]
        return self.rng.choice(forms)

    def plain_leaf(self):
        if self.chance(0.2):
            return f"({self.condition()})", 1
        if self.program.family == "integer" and self.chance(0.2):
            return str(wide_constant(self.rng)), 2.0**63
        text = f"({self.index_expression()})" if self.chance(0.4) else self.rng.choice(["2", "-1", "3", *self.extents])
        return text, float(max(map(abs, self.span(text))))

    def unary(self, a, x):
        forms = [(f"-({a})", x), (f"abs({a})", x), (f"{self.program.stored_type()}({a})", x * 1.01)]
        if self.program.has_fractions:
            forms += [(f"{name}({a})", 1) for name in ("tanh", "sin", "sigmoid", "erf")]
            forms += [(f"exp(cos({a}))", 3), (f"log(2 + sin({a}))", 2), (f"sqrt(1 + pow({a}, 2))", x + 1)]
            forms += [(f"digamma(2 + sin({a}))", 1), (f"lgamma(pi + cos({a}))", 3)]
        elif self.program.family == "integer":
            forms += [(f"sign({a})", 1), (f"third({a})", x), (f"({a} % -4)", x), (f"({a} > 1)", 1)]
            forms += [(f"~({a} + 0)", x), (f"({a} + 0 >> 2 & 15)", 15), (f"({a} + 0 << 3)", x), (f"relu({a})", x)]
        else:
            forms += [(f"sign({a})", 1), (f"halved({a})", x), (f"(int32({a}) % 3)", 2)]
            forms += [(f"rint(({a}) / 2.0)", x), (f"relu({a})", x), (f"(int32({a}) >> 1 & 5)", 5)]
        return forms

    def factor(self, text, magnitude, count):
        """A term of a product of `count`, which neither overflows nor rounds unless it is smooth."""
        if self.program.family == "integer":
            return text, 1
        if count <= MAX_PLAIN_FACTORS and magnitude < 100:
            return text, max(1, magnitude) ** count
        text = f"1 + sin({text}) / {max(64, count)}" if self.program.has_fractions else f"({text} > 1 ? -1 : 1)"
        return f"({self.condition()} ? {text} : 0)" if self.chance(0.2) else text, 3

    def operators(self):
        return ["+="] * 5 + ["min=", "max=", "*="] + ["="] * 4

    def first(self, accumulates):
        program = self.program
        left = [self.new_index() for _ in range(self.rng.choice([0, 1, 1, 2, 2, 2, 3]))]
        self.target = Tensor(f"Y{len(program.written)}", program.stored_type(), self.dims(left))
        self.operator = self.rng.choice([op for op in self.operators() if op != "=" or not accumulates])
        self.declares = accumulates or self.chance(0.6)
        if self.declares and self.chance(0.4):
            self.target.dims = [program.extent(40) if self.chance(0.7) else dim for dim in self.target.dims]
            left = self.scattered(left)
        elif self.declares:
            self.ranges.clear()
        line = self.finish(left, "" if accumulates or self.operator == "=" else "!")
        program.written.append(self.target)
        return line

    def update(self, target):
        self.target, self.operator = target, self.rng.choice(self.operators())
        left = [self.new_index(dim) for dim in target.dims]
        if self.chance(0.3):
            left = self.scattered(left)
        elif left and self.chance(0.3):
            index = self.rng.choice(left)
            self.ranges[index] = self.rng.choice(["1:{}", "0:{} / 2", "p:{} - 1"]).format(self.extents[index])
        return self.finish(left, "!" if self.operator != "=" and self.chance(0.1) else "")

    def scattered(self, left):
        """Left subscripts that are expressions; with `=`, ones that reach no element twice."""
        subscripts = []
        for index, dim in zip(left, self.target.dims, strict=True):
            if self.operator == "=":
                text = self.rng.choice([index, f"{index} + 1", f"2*{index}", f"{dim} - 1 - {index}", f"s*{index} - p"])
                guard = f"0 <= {text} < {dim}"
            else:
                text, guard = self.subscript(dim)
            subscripts.append(text)
            self.guards += [guard] if guard else []
        return subscripts

    def reduced_count(self):
        return self.rng.choice([0, 1, 1, 1, 2, 2, 3])

    def term(self, left):
        """The right side, in which every index that is nowhere else appears."""
        value, magnitude = self.expression(self.rng.choice(self.depths))
        used = " ".join([value, *left, *self.guards])
        used += "".join(f" {let}" for let in self.lets if mentions(used, let.split()[0]))
        unused = [index for index in self.extents if not mentions(used, index)]
        for start in range(0, len(unused), 3):
            value, magnitude = self.joined(value, magnitude, unused[start : start + 3])
        return value, magnitude

    def joined(self, value, magnitude, indices):
        return f"{value} * {self.new_input(self.dims(indices)).at(indices)}", magnitude * 3

    def finish(self, left, reset):
        for _ in range(0 if self.operator == "=" else self.reduced_count()):
            self.new_reduced_index()
        if self.chance(0.2):
            condition = self.condition()
            self.guards.append(condition)
        value, magnitude = self.term(left)
        count = self.points() // self.points(set(left) & set(self.extents))  # the most terms of one element
        if self.operator == "*=":
            value, growth = self.factor(value, magnitude, count)
            self.target.magnitude *= growth
        else:
            self.target.magnitude += magnitude * (count if self.operator == "+=" else 1)
        if self.target not in self.program.unread:
            self.program.unread.append(self.target)
        used = " ".join([value, *left, *self.guards])
        clauses = [f"{index} in {bounds}" for index, bounds in self.ranges.items()]
        clauses += [let for let in self.lets if mentions(used, let.split()[0])]
        clauses += [f"if {guard}" for guard in self.guards]
        where = f" where {', '.join(clauses)}" if clauses else ""
        return f"{self.target.at(left)} {self.operator}{reset} {value}{where}"

    def made_finite(self):
        """An empty min or max is infinite, and a later sum that meets infinities may be regrouped."""
        element = self.target.at("ijk"[: len(self.target.dims)])
        self.target.magnitude = max(self.target.magnitude, 9)
        return f"{element} = min(max({element}, -9), 9)"
