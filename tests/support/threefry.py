"""Threefry-2x32 with 13 rounds on Python's integers, as the oracle of `random`."""

# The lines "threefry2x32 13" of Random123's kat_vectors: counter, key and result.
KNOWN_ANSWERS = [
    ((0x00000000, 0x00000000), (0x00000000, 0x00000000), (0x9D1C5EC6, 0x8BD50731)),
    ((0xFFFFFFFF, 0xFFFFFFFF), (0xFFFFFFFF, 0xFFFFFFFF), (0xFD36D048, 0x2D17272C)),
    ((0x243F6A88, 0x85A308D3), (0x13198A2E, 0x03707344), (0xBA3E4725, 0xF27D669E)),
]
_WORD = 2**32


def threefry(key, counter):
    keys = [*key, key[0] ^ key[1] ^ 0x1BD11BDA] * 2
    x, y = counter
    for step, rotations in enumerate([(13, 15, 26, 6), (17, 29, 16, 24), (13, 15, 26, 6), (17,)]):
        x, y = (x + keys[step]) % _WORD, (y + keys[step + 1] + step) % _WORD
        for by in rotations:
            x = (x + y) % _WORD
            y = sum(divmod(y << by, _WORD)) ^ x
    return x, y


def uniform(seed, n):
    key, counter = (divmod(value % 2**64, _WORD)[::-1] for value in (seed, n))
    return (threefry(key, counter)[0] >> 8) / 2**24
