"""All that differs between cards: how a tile reaches shared memory, and how two are multiplied."""

from typing import Any

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu
from jaxtyping import Array, Float

from attn_jax.ops.backends.pallas.gpu.arranging import BLOCK, Plan

plgpu: Any = mosaic_gpu  # whose names differ between the versions of JAX that we take


def shared_memory(*shape: int, dtype: Any) -> Any:
    transforms = plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128)
    return plgpu.SMEM(shape, dtype, transforms=transforms)


class Hopper:
    """Copies by the tensor memory accelerator, and a warpgroup's products from shared memory."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.dtype = plan, plan.sizes.dtype

    @property
    def layout(self) -> Any:
        """Of a product's result, in registers."""
        return plgpu.Layout.WGMMA

    def barriers(self, copies: int, slots: int) -> Any:
        return plgpu.Barrier(num_arrivals=copies, num_barriers=slots)

    def start_copy(self, source: Any, target: Any, barriers: Any, slot: Any) -> None:
        plgpu.copy_gmem_to_smem(source, target, barriers.at[slot])

    def finish_copies(self, barriers: Any, slot: Any) -> None:
        plgpu.barrier_wait(barriers.at[slot])

    def times_transposed(self, left: Any, right: Any) -> Float[Array, "64 64"]:
        def multiply(total: Any) -> Array:
            plgpu.wgmma(total, left, right.transpose((1, 0)))
            return total[...]

        return pl.run_scoped(multiply, plgpu.ACC((BLOCK, BLOCK), jnp.float32))

    def plus_product(self, total: Array, left: Float[Array, "64 64"], right: Any) -> Array:
        add = pl.run_state(lambda own: plgpu.wgmma(own, left.astype(self.dtype), right))
        return add(plgpu.ACC.init(total))

    def store(self, target: Any, x: Array) -> None:
        def through(staged: Any) -> None:
            staged[...] = x.astype(self.dtype)
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(staged, target)
            plgpu.wait_smem_to_gmem(0)

        pl.run_scoped(through, shared_memory(*x.shape, dtype=self.dtype))


class Blackwell(Hopper):
    """It has Hopper's copies but not its products, so it takes those of a single warp, from registers."""

    @property
    def layout(self) -> Any:
        return plgpu.Layout.MMA_ACC(self.dtype)

    def finish_copies(self, barriers: Any, slot: Any) -> None:
        super().finish_copies(barriers, slot)
        plgpu.commit_smem()  # the threads have read the other slot, before a copy fills it again

    def times_transposed(self, left: Any, right: Any) -> Float[Array, "64 64"]:
        zeros = plgpu.layout_cast(jnp.zeros((BLOCK, BLOCK), jnp.float32), self.layout)
        return self._plus(zeros, left, right.transpose((1, 0)))

    def plus_product(self, total: Array, left: Float[Array, "64 64"], right: Any) -> Array:
        def through(staged: Any) -> Array:  # a result does not lie in registers as a factor must
            staged[...] = left.astype(self.dtype)
            return self._plus(total, staged, right)

        return pl.run_scoped(through, shared_memory(BLOCK, BLOCK, dtype=self.dtype))

    def _plus(self, total: Array, left: Any, right: Any) -> Array:
        layouts = plgpu.Layout.MMA_LHS(self.dtype), plgpu.Layout.MMA_RHS(self.dtype)
        factors = [plgpu.load(x, layout=way) for x, way in zip((left, right), layouts, strict=True)]
        if self.plan.interpret:  # the interpreter has no `mma`
            return total + jnp.dot(*factors, preferred_element_type=jnp.float32)
        return plgpu.mma(total, *factors)


class Ampere(Blackwell):
    """And Ada. Mosaic's `cp.async` cannot pick one head out of a row, so tiles go through registers."""

    def barriers(self, copies: int, slots: int) -> Any:
        return None

    def start_copy(self, source: Any, target: Any, barriers: Any, slot: Any) -> None:
        target[...] = plgpu.load(source, layout=self.layout, optimized=False)

    def finish_copies(self, barriers: Any, slot: Any) -> None:
        """Pallas itself makes the threads wait for each other's writes."""

    def store(self, target: Any, x: Array) -> None:
        plgpu.store(target, x.astype(self.dtype), optimized=False)


def instructions_for(plan: Plan) -> Hopper:
    """Hopper's, compiled for any other card, would abort the process."""
    return {8: Ampere, 9: Hopper}.get(plan.capability, Blackwell)(plan)
