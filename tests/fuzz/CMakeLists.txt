# scripts/fuzz links this with libFuzzer. In any other build it replays inputs, for tests/e2e/test_fuzz_inputs.py.
add_executable(fuzz entry.cpp chat_targets.cpp image_target.cpp model_targets.cpp request_target.cpp)
target_link_libraries(fuzz PRIVATE sluice_server sluice_scripted)
if(SLUICE_SANITIZE MATCHES fuzzer)
  target_link_options(fuzz PRIVATE -fsanitize=fuzzer)
else()
  target_sources(fuzz PRIVATE replay.cpp)
endif()
sluice_precompile(fuzz library_headers)
