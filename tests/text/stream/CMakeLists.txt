sluice_tests(stream USES sluice_stream)
