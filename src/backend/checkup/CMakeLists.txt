sluice_library(checkup STARTUP USES sluice_plan)
