sluice_library(grammar JOINED USES sluice_tokenizer)
