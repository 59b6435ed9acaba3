# Included by the Makefile.

CHAT = $(BUILD)/examples/chat
# The check uses this Python's own PyTorch if it has one, and installs the rest under $(BUILD).
CHAT_PYTHON ?= python3
CHAT_PACKAGES = torch transformers==5.27.1 gguf==0.19.0

.PHONY: chat chat-programs chat-check

chat: $(CHAT)/chat ## Run SmolLM2: ARGS='FOLDER "a prompt" --bits 4'; needs nlohmann-json3-dev and libicu-dev
	@$< $(ARGS)

chat-programs: $(CHAT)/chat $(CHAT)/tokens

chat-check: chat-programs $(CHAT)/python/installed ## Compare it with transformers; downloads that, and the model unless ARGS=FOLDER
	$(CHAT)/python/bin/python -B tools/check_chat.py $(CHAT) $(ARGS)

$(CHAT)/chat $(CHAT)/tokens: private LDLIBS += -licui18n -licuuc

$(CHAT)/python/installed:
	$(CHAT_PYTHON) -m venv --system-site-packages $(@D)
	$(@D)/bin/pip install --quiet --disable-pip-version-check $(CHAT_PACKAGES)
	@touch $@

-include $(CHAT)/chat.d $(CHAT)/tokens.d
