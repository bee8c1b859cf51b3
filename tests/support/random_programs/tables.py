"""Random defs around tables of pairs, which are reduced along either axis and then read again.

S0(i, j) +=! X(i, d) * Z(j, d)   r1(i) max=! S0(i, j)   S2(i, j) = tanh(S0(i, j) - r1(i))   c3(j) +=! S2(i, j) ...
"""

_TERMS = ["X(i, d) * Z(j, d)", "X(i, d) * Z(j, d) / D", "(X(i, d) - Z(j, d)) * (X(i, d) - Z(j, d)) / D"]


def random_tables(rng, is_square):
    """Takes X(N, D), Z(M, D) and integers T(N) below M. With `is_square`, M is N."""
    columns = "N" if is_square else "M"
    lines, tables, vectors = [f"S(i, j) +=! {rng.choice(_TERMS)}"], ["S"], []
    box = f"where i in 0:N, j in 0:{columns}"

    def element():
        name = rng.choice(tables)
        plain = [f"{name}(i, j)"] * 6 + [f"{name}(j, i)"] * is_square
        return rng.choice([*plain, f"({name}(i - 1, j) ?? 0)", f"({name}(i, j + 2) ?? 0.5)"])

    def value():
        own = f"{tables[-1]}(i, j)"
        other = rng.choice([element(), *vectors[-2:]])
        return rng.choice([own, f"{own} - {other} / 2", f"{own} * sin({other})", f"tanh({own} + {other} / 3)"])

    for number in range(rng.randint(3, 6)):
        index, name = rng.choice("ij"), f"t{number}"
        kind = rng.choice(["reduce"] * 4 + ["map", "map", "product", "mix", "look up", "overwrite"])
        if kind == "reduce":
            operator = rng.choice(["+", "max", "min", "logsumexp"])
            guard = rng.choice(["", "", ", if j <= i + 20 && i <= j + 25"])
            lines.append(f"{name}({index}) {operator}=! ({value()}){' / N' * (operator == '+')} {box}{guard}")
            vectors.append(f"{name}({index})")
        elif kind in ("map", "product"):
            lines.append(
                f"{name}(i, j) = {value()} {box}" if kind == "map" else f"{name}(i, j) +=! {rng.choice(_TERMS)}"
            )
            tables.append(name)
        elif kind == "mix":
            lines.append(f"{name}({index}, d) +=! ({value()}) * {'Z(j, d)' if index == 'i' else 'X(i, d)'} / N {box}")
            vectors.append(f"{name}({index}, 1)")
        elif kind == "look up":
            lines.append(f"{name}(i) = {rng.choice(tables)}(i, T(i))")
            vectors.append(f"{name}(i)")
        else:
            lines.append(f"{tables[-1]}({rng.choice(['i, T(i)', 'i, 3'])}) += X(i, 0)")
    lines.append(f"Y({rng.choice('ij')}) +=! sin({' + '.join([element(), *vectors])}) * {tables[-1]}(i, j) {box}")
    body = "".join(f"  {line}\n" for line in lines)
    return f"def f(double(N, D) X, double({columns}, D) Z, int(N) T) -> (Y) {{\n{body}}}"
