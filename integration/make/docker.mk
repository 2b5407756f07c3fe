# Debian's dockerd stands for the releases that know nothing of CDI, and the newest one for the
# others. Both are driven by the newest client.
MOBY_VERSION := 2.0.0-beta.24
# The release of Docker on which that version of the Go module builds.
MOBY_RELEASE := 29.8.0
DOCKER_CLIENT_VERSION := 29.5.2
COMPOSE_VERSION := 5.5.1

DEBIAN_DOCKER := $(TOOLS)/docker
MOBY := $(TOOLS)/moby-$(MOBY_VERSION)
DOCKER_CLIENT := $(TOOLS)/docker-client-$(DOCKER_CLIENT_VERSION)-$(COMPOSE_VERSION)

ENGINE_TOOLS += $(DEBIAN_DOCKER)/usr/sbin/dockerd $(MOBY)/dockerd $(DOCKER_CLIENT)/bin/docker
ENGINE_FLAGS += -debian-docker=$(DEBIAN_DOCKER) -moby=$(MOBY) -docker-client=$(DOCKER_CLIENT)

.PHONY: test-docker
test-docker: ## Run only the engine tests on Docker
	$(MAKE) test-engines RUN=Docker

# It is unpacked and not installed, which would start it.
$(DEBIAN_DOCKER)/usr/sbin/dockerd:
	mkdir -p $(DEBIAN_DOCKER) && cd $(DEBIAN_DOCKER) && apt-get download docker.io && dpkg --extract docker.io*.deb . && rm docker.io*.deb

$(MOBY)/dockerd:
	CGO_ENABLED=0 GOBIN=$(@D) $(GO) install -tags exclude_graphdriver_btrfs -ldflags '-X github.com/moby/moby/v2/dockerversion.Version=$(MOBY_RELEASE)' \
		$(foreach program,docker-proxy dockerd,github.com/moby/moby/v2/cmd/$(program)@v$(MOBY_VERSION))

$(DOCKER_CLIENT)/bin/docker:
	$(call conda-create,$(DOCKER_CLIENT),docker-cli=$(DOCKER_CLIENT_VERSION) docker-compose=$(COMPOSE_VERSION))
