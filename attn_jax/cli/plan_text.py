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
        "attention": (", ".join(plan.attention) or "no softmax")
        + ", if it passes the run's trial" * ("pallas" in plan.attention),
        "fits": _verdict(plan),
        "step time": f"at least {1000 * bound:.1f} ms" if bound else "unknown for this device",
    }
    if (kept := plan.decoding_state_bytes) is not None:
        rows["decoding state"] = (
            f"{kept:,} bytes for a text of {plan.decoding_state_length:,} tokens"
        )
    if plan.estimated_seconds_per_step and plan.estimated_seconds_by_part:
        rows |= _estimate(plan, plan.estimated_seconds_per_step, plan.estimated_seconds_by_part)
    extra, done = ("tpu", "lowered") if plan.device.startswith("TPU") else ("cuda", "traced")
    lowered = (
        f"\n\nThe step was {done}, but not compiled: the memory of its activations, its collectives "
        f'and whether\nits kernels compile need the compiler. On Linux: pip install ".[{extra}]".'
    )
    unchecked = (
        "\n\nThe time is an estimate, from a roofline, and unchecked on any chip. A run logs its real "
        "step beside it."
    )
    return aligned(rows) + unchecked * ("estimated step" in rows) + lowered * (not plan.compiled)


def _estimate(plan: "Plan", seconds: float, by_part: dict[str, float]) -> dict[str, str]:
    rows = {
        "estimated step": f"{1000 * seconds:.1f} ms, {plan.estimated_share_of_peak:.0%} of peak"
    }
    rows |= {
        f"  {part.replace('_', '-')}": f"{1000 * each:.1f} ms" for part, each in by_part.items()
    }
    if plan.estimated_hours is None:
        return rows | {"estimated run": "unknown; set train.steps in place of train.epochs"}
    chip_hours = plan.estimated_hours * plan.devices
    return rows | {
        "estimated run": f"{plan.estimated_hours:,.2f} hours, {chip_hours:,.1f} device-hours"
    }


def _verdict(plan: "Plan") -> str:
    if plan.fits is not False:
        also = {
            True: ", and without the kernel too",
            False: ", but not without the kernel",
            None: "",
        }
        return f"yes{also[plan.fits_without_kernel]}" if plan.fits else "unknown; the state does"
    if plan.suggestion:
        return f"no; {'it' if plan.compiled else 'the state'} does with {plan.suggestion}"
    return "no; take more or larger chips, a smaller model, or a shorter data.row_length"
