sluice_library(checkpoint JOINED USES sluice_base)
add_subdirectory(hub)
