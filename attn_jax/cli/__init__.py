"""The `attn-jax` command. JAX is imported only once the arguments are parsed."""

import contextlib
import errno
import gc
import os
import sys
import warnings
from collections.abc import Iterator, Sequence

from attn_jax.cli.arguments import parse
from attn_jax.errors import OUT_OF_MEMORY, UserError, is_out_of_memory

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 2 after a user's mistake, and 128 + n after signal n."""
    arguments = parse(sys.argv[1:] if argv is None else argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            with _without_collecting():
                from attn_jax.cli import commands, overwriting, process

            process.set_up(arguments)
            overwriting.check_output(arguments)
            return getattr(commands, arguments.command.replace("-", "_"))(arguments) or 0
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # for the flush at exit
        return 141
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        from attn_jax.storage import is_storage_failure

        if is_out_of_memory(error):
            _complain("error", OUT_OF_MEMORY)
        elif isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            place = error.filename or "the output"
            _complain("error", f"No room is left for {place}. Make some, and run this again.")
        elif isinstance(error, UserError) or is_storage_failure(error):
            _complain("error", error)
        else:
            raise
    return 2


@contextlib.contextmanager
def _without_collecting() -> Iterator[None]:
    """Importing JAX makes many objects that never die, and the collector would keep walking them."""
    first = "jax" not in sys.modules and gc.isenabled()
    if first:
        gc.disable()
    try:
        yield
    finally:
        if first:
            gc.freeze()
            gc.set_threshold(50_000)  # tracing makes as many
            gc.enable()


def _show_warning(message: object, *place: object, **more: object) -> None:
    from attn_jax.cli import compilation_cache

    if not compilation_cache.heal(str(message)):
        _complain("warning", message)


def _complain(kind: str, message: object) -> None:
    from attn_jax import notices

    notices.write(f"attn-jax: {kind}: {message}")
