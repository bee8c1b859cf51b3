"""The public path of the Pygments lexer. It is not in `tcdsl` itself, which would then have to import Pygments.

pygments.highlight(text, tcdsl.highlight.TcLexer(), formatter)
"""

from tcdsl.parser.highlight import TcLexer

__all__ = ["TcLexer"]
