find_package(OpenSSL REQUIRED COMPONENTS Crypto)
find_package(CURL REQUIRED)
sluice_library(hub STARTUP JOINED USES sluice_base OpenSSL::Crypto CURL::libcurl)
