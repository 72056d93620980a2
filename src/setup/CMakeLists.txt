sluice_library(setup STARTUP JOINED USES sluice_engine sluice_chat sluice_image sluice_hub)
