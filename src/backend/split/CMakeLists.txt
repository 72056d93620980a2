sluice_library(split STARTUP JOINED USES sluice_plan)
