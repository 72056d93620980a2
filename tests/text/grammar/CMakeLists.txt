sluice_tests(grammar USES sluice_grammar)
