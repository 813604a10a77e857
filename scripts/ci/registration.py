"""Read the hardware that a test file registers for, without running it or installing SGLang."""

import ast

from ci.commands import Refusal, quote

_HARDWARE = {"register_cpu_ci": "cpu", "register_cuda_ci": "cuda"}
_PARAMETERS = ("est_time", "suite", "nightly", "disabled")


def hardware_of(path: str, source: bytes) -> str:
    """The hardware of the file's first registration that is not disabled."""
    try:
        statements = ast.parse(source).body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise Refusal(f"`{path}` is not valid Python: {quote(error)}.") from None
    reason = "calls neither `register_cpu_ci` nor `register_cuda_ci` at its top level"
    for statement in statements:
        match statement:
            case ast.Expr(ast.Call(ast.Name(name), positional, keywords)) if name in _HARDWARE:
                given = dict(zip(_PARAMETERS, positional, strict=False))
                given |= {str(keyword.arg): keyword.value for keyword in keywords}
                match given.get("disabled"):
                    case ast.Constant(str(why)):
                        reason = f"is disabled: {quote(why)}"
                    case _:
                        return _HARDWARE[name]
    raise Refusal(f"`{path}` {reason}.")
