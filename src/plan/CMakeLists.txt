sluice_library(plan STARTUP JOINED USES sluice_checkpoint)
