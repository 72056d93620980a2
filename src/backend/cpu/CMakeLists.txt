sluice_library(cpu RECURSE JOINED USES sluice_backend_common)

# These rely on the compiler to unroll and vectorise plain loops.
file(GLOB vector_sources simd/*.cpp stored/*.cpp)
set_source_files_properties(${vector_sources} attention.cpp product.cpp rope_and_store.cpp sample.cpp weights.cpp
                            PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O3>)
