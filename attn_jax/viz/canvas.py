"""What all plots share: axes, and labels that stay legible, literal and in a font that has them."""

import functools
import importlib
import io
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from attn_jax.errors import UserError
from attn_jax.storage import PathLike, as_path, write_whole

# Matplotlib is optional, and slow to import.
Axes: TypeAlias = Any
Figure: TypeAlias = Any
_PREFERRED = ("Noto Sans CJK", "Source Han Sans", "PingFang", "Microsoft YaHei", "WenQuanYi")
_LONGEST_LABEL = 24


def matplotlib(module: str) -> Any:
    try:
        return importlib.import_module(f"matplotlib.{module}")
    except ImportError:
        raise UserError('Plots need the viz extra: pip install ".[viz]".') from None


def new_figure(width: float, height: float) -> Figure:
    """Outside pyplot, so that it shows once as a cell's result, and a loop of plots leaks none."""
    return _figure_class()(figsize=(width, height), layout="constrained")


def axes(ax: Axes | None, width: float, height: float) -> Axes:
    return new_figure(width, height).add_subplot() if ax is None else ax


def picture_format(path: PathLike) -> str:
    suffix = as_path(path).suffix.lower()
    if suffix not in (".html", ".htm", ".png", ".svg", ".pdf"):
        raise UserError(f"{path} must end in .html, .png, .svg, .pdf.")
    return "html" if suffix == ".htm" else suffix[1:]


def save(path: PathLike, page: Callable[[], str], plot: Callable[[], Figure]) -> None:
    """Whichever of the two the name's ending asks for."""
    buffer = io.BytesIO()
    if (format := picture_format(path)) == "html":
        buffer.write(page().encode())
    else:
        plot().savefig(buffer, format=format, dpi=130, bbox_inches="tight")
    write_whole(as_path(path), buffer.getvalue())


def label_ticks(axis: Any, labels: Sequence[str], inches: float, **style: Any) -> None:
    """Shrinks the labels to fit so many inches, and past that shows only every nth."""
    room = 72 * inches / max(1, len(labels)) / 1.15
    every = max(1, int(-(-5.5 // room)))
    shown = [one_line(label) for label in labels[::every]]
    size = min(10, room * every)
    axis.set_ticks(range(0, len(labels), every), shown, fontsize=size, **literal(shown), **style)
    axis.set_tick_params(length=0)


def literal(texts: Sequence[str]) -> dict[str, Any]:
    """Text properties under which `$x$` stays as it is, and every character has a glyph."""
    fonts = matplotlib("font_manager")
    families = list(fonts.FontProperties().get_family())
    lacking = set("".join(texts)) - _characters(fonts.findfont(fonts.FontProperties()))
    for name, path in _installed_fonts() if lacking else ():
        if lacking & _characters(path):
            families.append(name)
            if not (lacking := lacking - _characters(path)):
                break
    if lacking:
        warnings.warn(
            f"no installed font has {''.join(sorted(lacking))[:20]}, so a plot shows boxes. Install "
            "one, such as Noto Sans CJK (on Debian: apt install fonts-noto-cjk), or draw an .html page.",
            stacklevel=2,
        )
    return {"parse_math": False, "usetex": False, "fontfamily": families}


def one_line(label: str) -> str:
    text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in label)
    return text if len(text) <= _LONGEST_LABEL else text[: _LONGEST_LABEL - 1] + "…"


@functools.cache
def _figure_class() -> type:
    class Figure(matplotlib("figure").Figure):  # type: ignore[misc]
        def _repr_png_(self) -> bytes:
            self.savefig(buffer := io.BytesIO(), format="png", dpi=100, bbox_inches="tight")
            return buffer.getvalue()

    return Figure


@functools.cache
def _characters(path: str) -> frozenset[str]:
    return frozenset(map(chr, matplotlib("font_manager").get_font(path).get_charmap()))


@functools.cache
def _installed_fonts() -> list[tuple[str, str]]:
    """Names and files, those for Chinese first."""
    fonts = matplotlib("font_manager")
    # Matplotlib lists the fonts once, and so misses any that were installed since.
    for path in set(fonts.findSystemFonts()) - {font.fname for font in fonts.fontManager.ttflist}:
        try:
            fonts.fontManager.addfont(path)
        except (OSError, RuntimeError, NotImplementedError):
            continue
    usable = {
        font.name: font.fname
        for font in fonts.fontManager.ttflist
        if font.style == "normal"
        and font.weight in (400, "normal")
        and Path(font.fname).exists()
        and not font.name.startswith(
            ("Last Resort", "cm", "STIXNonUni")
        )  # boxes, or misplaced glyphs
    }
    return sorted(usable.items(), key=lambda font: (not font[0].startswith(_PREFERRED), font[0]))
