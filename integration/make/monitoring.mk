PROMTOOL_VERSION := 2.42.0
PROMTOOL_SUITE := bookworm
PROMTOOL := $(TOOLS)/promtool-$(PROMTOOL_VERSION)/promtool

.PHONY: test-monitoring

test-monitoring: $(PROMTOOL) ## Test the alert rules and the dashboard with promtool, which it downloads from Debian
	$(GO) test -count=1 -v -tags integration ./integration/monitoring -args -promtool=$(PROMTOOL)

$(PROMTOOL):
	integration/fetch-promtool.sh $(PROMTOOL_SUITE) $(PROMTOOL_VERSION) $@
