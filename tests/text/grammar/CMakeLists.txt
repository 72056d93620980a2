sluice_tests(grammar USES sluice_grammar)

# tests/e2e/test_schemas.py checks this program's output with jsonschema, and bench/masks.py times it.
add_executable(schema_walk walk/main.cpp)
target_include_directories(schema_walk PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(schema_walk PRIVATE sluice_grammar)
