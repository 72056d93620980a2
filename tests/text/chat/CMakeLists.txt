sluice_tests(chat USES sluice_chat)
