sluice_library(setup USES sluice_engine sluice_chat sluice_hub)
