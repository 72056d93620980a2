# tests/e2e/test_image_files.py compares this program's output with Pillow's and torchvision's.
add_executable(image_pixels pixels.cpp)
target_link_libraries(image_pixels PRIVATE sluice_image)
