"""The released path of `support/errors.py`, which pickles and users' code name."""

from tcdsl.support.errors import *  # noqa: F403
