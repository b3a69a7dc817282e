"""MLIR's context. As a script, this turns the bytecode on its standard input into text."""

import sys

from jaxlib.mlir import ir
from jaxlib.mlir._mlir_libs import _jax_mlir_ext
from jaxlib.mlir.dialects import chlo, sdy, stablehlo


def new_context() -> ir.Context:
    """One that knows StableHLO and quantized types."""
    context, registry = ir.Context(), ir.DialectRegistry()
    context.enable_multithreading(False)
    _jax_mlir_ext.register_dialects(registry)
    context.append_dialect_registry(registry)
    for dialect in (stablehlo, chlo, sdy):
        dialect.register_dialect(context)
    # Reading any artifact is the one way that jaxlib offers to load the dialect of quantized types.
    empty = stablehlo.serialize_portable_artifact_str("module {}", stablehlo.get_current_version())
    stablehlo.deserialize_portable_artifact(context, empty)
    # Ops of other dialects are then listed with the rest that kgen cannot run.
    context.allow_unregistered_dialects = True
    return context


if __name__ == "__main__":
    module = stablehlo.deserialize_portable_artifact(new_context(), sys.stdin.buffer.read())
    module.operation.print(file=sys.stdout.buffer, binary=True, enable_debug_info=True, print_generic_op_form=True)
