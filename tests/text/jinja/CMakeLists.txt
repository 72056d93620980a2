sluice_tests(jinja USES sluice_jinja)

# tests/e2e/test_jinja.py compares this program's output with jinja2's.
add_executable(jinja_render render/main.cpp)
target_link_libraries(jinja_render PRIVATE sluice_jinja)
