sluice_tests(tokenizer USES sluice_tokenizer)
