"""An order of tests in which a run that is cut short has still tried every feature."""

from collections import Counter


def breadth_first(items, files):
    """One test of each file; then the first case of each test, the second, and so on. Each round follows `files`."""
    ranks, seen, keys = {name: rank for rank, name in enumerate(files)}, Counter(), {}
    for item in items:
        file = item.path.name
        keys[item] = seen[file] > 0, seen[file, item.originalname], ranks.get(file, len(ranks))
        seen.update([file, (file, item.originalname)])
    return sorted(keys, key=keys.get)
