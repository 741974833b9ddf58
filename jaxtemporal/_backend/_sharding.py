"""Inputs on a mesh with explicit axes, whose shardings JAX would want spelled out at every step."""

from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

Tree = TypeVar("Tree")


def _mesh_of(tree: Any) -> AbstractMesh:
    """The mesh that is set, or else that of the traced values. It is empty if there is none."""
    traced = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.core.Tracer)]
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in traced)]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def may_be_split(tree: Any) -> bool:
    """Whether the compiler is free to split the work on these traced values among devices."""
    mesh = _mesh_of(tree)
    return any(mesh.shape[axis] > 1 for axis in mesh.auto_axes)


def call_unsharded(function: Callable[..., Tree], *arguments: Any) -> Tree:
    """Call a function while tracing, and leave its layout over any explicit axes to the compiler.

    The results are replicated, but for an axis that `vmap` hides, which keeps its sharding.
    """
    if not (mesh := _mesh_of(arguments)).explicit_axes:
        return function(*arguments)
    traced, others = eqx.partition(arguments, lambda leaf: isinstance(leaf, jax.core.Tracer))
    return jax.sharding.auto_axes(
        lambda traced: function(*eqx.combine(traced, others)),
        axes=mesh.explicit_axes,
        out_sharding=NamedSharding(mesh, PartitionSpec()),
    )(traced)
