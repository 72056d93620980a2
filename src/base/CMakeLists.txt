find_package(OpenSSL REQUIRED COMPONENTS Crypto)

sluice_library(base RECURSE USES fmt::fmt nlohmann_json::nlohmann_json OpenSSL::Crypto Threads::Threads ${CMAKE_DL_LIBS})
