sluice_library(setup STARTUP USES sluice_engine sluice_chat sluice_image sluice_hub)
