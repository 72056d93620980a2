sluice_library(split STARTUP USES sluice_plan)
