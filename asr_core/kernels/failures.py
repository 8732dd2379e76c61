"""The cause of a failure to compile or run a kernel, on one line."""

import re

_MAX_CHARACTERS = 300
# Compilers begin with their own name, a command or a source listing, and give the cause later.
_CAUSE_LINE = re.compile(r"\b(error|fatal)\b *:|^\w+(Error|Exception)\b", re.IGNORECASE)


def describe_cause(error: BaseException) -> str:
    """Return the type of the innermost exception of `error`, and the line that says the most."""
    # Dynamo and Inductor raise their wrappers `from None`, and keep the cause in an attribute.
    inner = getattr(error, "inner_exception", None) or error.__cause__
    if inner:
        return describe_cause(inner)
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [""]
    line = next(filter(_CAUSE_LINE.search, lines), lines[0])
    if getattr(error, "error_message", None):  # Triton's, whose text begins with the source.
        line = str(vars(error)["error_message"]).partition("\n")[0]
    return f"{type(error).__name__}: {line[:_MAX_CHARACTERS]}"
