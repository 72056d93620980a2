find_package(OpenSSL REQUIRED COMPONENTS Crypto)
pkg_check_modules(XXHASH REQUIRED libxxhash) # only its header is used
sluice_library(cache JOINED USES sluice_base OpenSSL::Crypto)
target_include_directories(sluice_cache SYSTEM PRIVATE ${XXHASH_INCLUDE_DIRS})
