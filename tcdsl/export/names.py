"""Which names an exported function, and so its header, may have.

check_name("conv2d", for_cuda=False)   passes
check_name("free", for_cuda=False)     raises: it would replace the C library's function in the whole program
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import re
import signal

from tcdsl.codegen.cuda.names import KEYWORDS
from tcdsl.support.errors import ArgumentError

_MAX_LENGTH = 200  # it is also a file's name

# What the standard headers define, but no shared library has.
_STANDARD = """
    main std alloca assert at_quick_exit atexit complex errno fpclassify fstat i386 imaginary iscanonical iseqsig
    isfinite isgreater isgreaterequal isinf isless islessequal islessgreater isnan isnormal issignaling issubnormal
    isunordered iszero jmp_buf linux lstat math_errhandling noreturn offsetof pthread_atfork signbit sigsetjmp stat
    stderr stdin stdout typeof_unqual u_char u_int u_long u_short uint ulong unix unreachable ushort va_arg va_copy
    va_end va_list va_start fd_set BUFSIZ CMPLX CMPLXF CMPLXL DIR EOF FILE I INFINITY MAXFLOAT NAN NDEBUG NULL SNAN WEOF
    assert_perror crypt fd_mask isascii_l sched_priority sigjmp_buf sigmask strdupa strndupa toascii_l
"""
_LIKE_A_MACRO = re.compile(
    r"[A-Z][A-Z0-9]*_[A-Z0-9_]+|M_[A-Z0-9]\w*|(PRI|SCN)[diouxX]\w+|(SNAN|CMPLX|WIF|WEXIT|WSTOP|WNO)[A-Z0-9]*"
    r"|hto[bl]e\d+|[bl]e\d+toh|(pthread|sigev|sa|si)_\w+|[LP]_(tmp|cterm|cuser)\w+"
)
# With -I, NAME.h would stand in for the system's header.
_HEADERS = """
    ctype endian fcntl features fenv inttypes limits locale math pthread sched stdalign stdarg stdatomic stdbool stddef
    stdint stdio stdlib stdnoreturn string strings tgmath threads uchar unistd wchar wctype
"""
_CUDA = re.compile(
    r"cuda\w*|cu[A-Z]\w*|CU[a-z]\w*|nv|nvcuda|mma|dim3|half2?|nv_\w+|(make_)?(u?(char|short|int|long|longlong)|float|double)[1-4]\w*"
    r"|threadIdx|(block|grid)(Idx|Dim)|warpSize|atomic[A-Z]\w*|clock64|(u?ll|u)?(min|max)|(tex|surf)([123]D|Cubemap)\w*"
    r"|(r?norm([34]d)?|normcdf(inv)?|erfc?inv|erfcx|rsqrt|rcbrt|rhypot|(sin|cos|sincos)pi|cyl_bessel_i[01]|fdivide)f?"
    r"|(builtin|device|driver|library|surface|texture|vector)_(types|functions)"
)


def check_name(name: str, for_cuda: bool) -> None:
    if reason := _objection(name, for_cuda):
        raise ArgumentError(
            f"an exported function cannot be called {name[:_MAX_LENGTH]!r}: {reason}",
            hint="choose another name with --name, such as --name my_kernel",
        )


def _objection(name: str, for_cuda: bool) -> str | None:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        return "a C name has only ASCII letters, digits and underscores, and starts with no digit"
    if len(name) > _MAX_LENGTH:
        return f"it is longer than {_MAX_LENGTH} characters"
    if name in KEYWORDS:
        return "it is a keyword of C or C++"
    if re.search(r"^_|__|_t?$", name):
        return "names that start or end with _, hold __ or end with _t are reserved"
    if name.lower().startswith("tcdsl"):
        return "the exported code uses names that start with tcdsl"
    if name in _STANDARD.split() or hasattr(errno, name) or name in signal.Signals.__members__ or _in_libc(name):
        return "C or its library already uses that name"
    if _LIKE_A_MACRO.fullmatch(name):
        return "it could be a macro of the C library"
    if name in _HEADERS.split():
        return f"its header would hide the system's <{name}.h>"
    if for_cuda and _CUDA.fullmatch(name):
        return "CUDA already uses that name"
    return None


def _in_libc(name: str) -> bool:
    for library in "libm.so.6", "libpthread.so.0", "libSystem.dylib":  # a search also covers libc, which they need
        with contextlib.suppress(OSError, AttributeError):
            return ctypes.CDLL(library)[name] is not None
    return False
