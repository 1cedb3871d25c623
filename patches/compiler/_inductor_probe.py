"""For probes that build a kernel."""

from compat._engine.errors import CannotProbe


def require_compiler(*, for_vector_code: bool = False) -> None:
    from torch._inductor import config
    from torch._inductor.cpp_builder import get_cpp_compiler
    from torch._inductor.exc import InvalidCxxCompiler

    try:
        get_cpp_compiler()
    except InvalidCxxCompiler as error:
        raise CannotProbe("Inductor finds no C++ compiler") from error
    if not for_vector_code:
        config.cpp.vec_isa_ok = False  # the search for vector units takes longer than a probe
