"""How LLVM modules are linked and optimized."""

from graphlib import TopologicalSorter

from llvmlite import binding, ir
from numba.core.codegen import JITCodeLibrary


class UnoptimizedLibrary(JITCodeLibrary):
    """Holds a callee's LLVM IR. Numba would optimize it and generate its machine code before linking it."""

    def add_ir_module(self, module: ir.Module) -> None:
        for function in module.functions:
            for argument in function.args:
                if size := getattr(argument.type, "tuple_size", 0):  # its fields can be loaded outside of loops
                    argument.add_attribute("noalias")
                    argument.attributes.dereferenceable = size
        super().add_ir_module(module)

    def _optimize_functions(self, module: binding.ModuleRef) -> None:
        module.data_layout = self._codegen._data_layout

    def finalize(self) -> None:
        for function in self._final_module.functions:
            if not function.is_declaration and function.linkage == binding.Linkage.external:
                function.linkage = "linkonce_odr"
        self._shared_module, self._finalized = self._final_module, True


class ProgramLibrary(JITCodeLibrary):
    """Optimizes an entry point with all its callees, once. They become internal, so their names cannot collide."""

    unrolls_loops = True
    _linking_libraries: list[JITCodeLibrary]
    _optimize_functions = UnoptimizedLibrary._optimize_functions

    def finalize(self) -> None:
        # A callee is linked only if a function that is already linked needs it, so callers come first.
        self._linking_libraries = _sort_callees(self._linking_libraries)
        super().finalize()

    def _optimize_final_module(self) -> None:
        for function in self._final_module.functions:
            if function.linkage == binding.Linkage.linkonce_odr and not function.name.startswith("NRT_"):
                function.linkage = "internal"
        options = binding.create_pipeline_tuning_options(speed_level=2)
        options.loop_vectorization, options.loop_unrolling = True, self.unrolls_loops
        pass_builder = binding.create_pass_builder(self._codegen._tm, options)
        pass_builder.getModulePassManager().run(self._final_module, pass_builder)


class KernelLibrary(ProgramLibrary):
    unrolls_loops = False  # a kernel's loops are vectorized instead, and unrolling takes a quarter of LLVM's time


def _sort_callees(libraries: list[JITCodeLibrary]) -> list[JITCodeLibrary]:
    """Return the libraries and their unlinked callees, with each caller before its callees."""
    graph: dict[JITCodeLibrary, list[JITCodeLibrary]] = {}
    while libraries:
        if (library := libraries.pop()) not in graph:
            graph[library] = library._linking_libraries if isinstance(library, UnoptimizedLibrary) else []
            libraries += graph[library]
    return [*TopologicalSorter(graph).static_order()][::-1]
