sluice_library(checkup STARTUP JOINED USES sluice_plan)
