"""A plan as text."""

from typing import TYPE_CHECKING

from attn_jax.cli.printing import aligned

if TYPE_CHECKING:
    from attn_jax.runner import Plan


def plan_text(plan: "Plan") -> str:
    def gib(size: int | None) -> str:
        return "unknown" if size is None else f"{size / 2**30:.2f} GiB"

    mesh = ", ".join(f"{axis} {size}" for axis, size in plan.mesh.items())
    collectives = ", ".join(f"{count} {name}" for name, count in plan.collectives.items())
    bound = plan.seconds_per_step
    rows = {
        "devices": f"{plan.devices} × {plan.device}"
        + f" in {plan.slices} slices" * (plan.slices > 1)
        + f" ({mesh})",
        "parameters": f"{plan.parameters:,}",
        "state a device": gib(plan.state_bytes_per_device),
        "memory a device": f"{gib(plan.bytes_per_device)} of {gib(plan.capacity)}",
        "FLOPs a step": f"{plan.flops_per_step:.3g}",
        "collectives": collectives or ("none" if plan.fits else "unknown"),
        "attention": ", ".join(plan.attention)
        + ", if it passes the run's trial" * ("pallas" in plan.attention),
        "step time": f"at least {1000 * bound:.1f} ms" if bound else "unknown for this device",
        "fits": _verdict(plan),
    }
    lowered = (
        "\n\nThe step was lowered, but not compiled: the memory of its activations, its collectives "
        'and whether\nits kernels compile need the TPU compiler. On Linux: pip install ".[tpu]".'
    )
    return aligned(rows) + lowered * (not plan.compiled)


def _verdict(plan: "Plan") -> str:
    if plan.fits is not False:
        return "yes" if plan.fits else "unknown; the state does"
    if plan.suggestion:
        return f"no; {'it' if plan.compiled else 'the state'} does with {plan.suggestion}"
    return "no; take more or larger chips, a smaller model, or a shorter data.row_length"
