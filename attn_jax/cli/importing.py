"""`--import`: runs the user's own code, which registers its attention and its tasks."""

import importlib
import importlib.util
import sys
from pathlib import Path

from attn_jax.errors import UserError


def import_code(name: str) -> None:
    """A file, which may import its neighbours, or a module, which may be in the working folder."""
    path = Path(name).expanduser()
    if path.suffix != ".py" and "/" not in name:
        sys.path.append(str(Path.cwd()))
        try:
            importlib.import_module(name)
        except (ModuleNotFoundError, TypeError, ValueError) as error:
            if name[:1].isidentifier() and not f"{name}.".startswith(
                f"{getattr(error, 'name', '')}."
            ):
                raise  # a fault inside the user's code, which its traceback shows best
            raise UserError(
                f"--import: there is no module {name}. Name a .py file, or a module."
            ) from None
        return
    spec = importlib.util.spec_from_file_location(path.stem, path.resolve())
    if not path.is_file() or spec is None or spec.loader is None:
        raise UserError(f"--import: {name} is no Python file.")
    sys.path.append(str(path.resolve().parent))
    # Dataclasses look their module up by name, and a file called random.py must not replace Python's.
    taken = path.stem in sys.modules or path.stem in sys.stdlib_module_names
    module = importlib.util.module_from_spec(spec)
    module.__name__ = f"{path.stem}_of_the_user" if taken else path.stem
    sys.modules[module.__name__] = module
    exec(compile(path.read_bytes(), str(path), "exec"), vars(module))
