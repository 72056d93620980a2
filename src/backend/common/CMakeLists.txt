sluice_library(backend_common JOINED USES sluice_plan)
