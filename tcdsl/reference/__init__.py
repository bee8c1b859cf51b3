"""The slow, plain interpreter that defines right answers. It shares no code with the compiler's passes.

interpret(definition, {"N": 3}, {"X": np.array([1.0, 2.0, 3.0])})   ->  (array(6.0),)
"""

from tcdsl.reference.statements import interpret

__all__ = ["interpret"]
